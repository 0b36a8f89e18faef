//! The fix for each way in which a machine stops Bubblewrap.

use std::path::Path;

pub(super) const INSTALL: &str = "install Bubblewrap 0.8 or later (`sudo apt-get install bubblewrap`; Ubuntu 22.04's is too old), \
    or name one with `bubblewrapCommand` under [settings] in the policy";

pub(super) const FUSE: &str = "folders need FUSE: install it (`sudo apt-get install fuse3`), and see that this user can open /dev/fuse. \
    In Docker, add `--device /dev/fuse`";

const APPARMOR: &str = "Ubuntu's AppArmor restricts user namespaces. Load its profile for Bubblewrap, which then applies to every use of /usr/bin/bwrap:
    sudo apt-get install apparmor-profiles
    sudo install -m 0644 /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/
    sudo apparmor_parser --replace /etc/apparmor.d/bwrap-userns-restrict";

const NAMESPACES: &str = "unprivileged user namespaces are turned off or used up. An administrator can allow them with \
    `sysctl user.max_user_namespaces=15000`, and on Debian `sysctl kernel.unprivileged_userns_clone=1`";

const CONTAINER: &str = "a container must allow nested namespaces and a fresh /proc. For Docker, run it with \
    `--security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined`, \
    or use WebAssembly capsules, which need none of this";

/// What Bubblewrap `said`, and the fix if it is a known failure.
pub(super) fn for_failed_launch(said: &str) -> String {
    let apparmor = std::fs::read_to_string("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
        .is_ok_and(|on| on.trim() == "1");
    let container = ["/.dockerenv", "/run/.containerenv"].iter().any(|marker| Path::new(marker).exists());
    let mentions = |words: &[&str]| words.iter().any(|word| said.contains(word));
    let refused = mentions(&["new namespace", "uid map", "Failed to make / slave", "pivot_root"]);
    let hint = if mentions(&["RTM_NEWADDR"]) || (refused && apparmor && !mentions(&["ENOSPC"])) {
        APPARMOR
    } else if mentions(&["mount proc"]) || (refused && container && !mentions(&["ENOSPC"])) {
        CONTAINER
    } else if refused {
        NAMESPACES
    } else if mentions(&["Unknown option"]) {
        INSTALL
    } else {
        "run `capsule doctor`"
    };
    format!(
        "Bubblewrap cannot start a cell: {}\nTo fix it: {hint}",
        capsule_policy::EscapedLines(said.trim())
    )
}
