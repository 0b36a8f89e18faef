# Inert until a profile's own patch gives this row `capsules` or `installed: true`.
- insert:
    - id: dsh-capsule-host
      name: dsh-capsule
      config:
        capsules: []
