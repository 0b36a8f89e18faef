//! The gate's rules for the address that a granted host turns out to have.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use ipnet::IpNet;

use crate::{Authority, Denial, Endpoint, Host, Kind, Reason};

/// Link-local ranges, the clouds' metadata services outside them, and what is no host at all.
const NEVER: &str =
    "0.0.0.0/8 169.254.0.0/16 224.0.0.0/4 240.0.0.0/4 100.100.100.200/32 168.63.129.16/32 192.0.0.192/32
    ::/128 fe80::/10 ff00::/8 fd00:ec2::/32 fd20:ce::254/128 fd00:c1::a9fe:a9fe/128";

const PRIVATE: &str =
    "10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24 192.88.99.0/24
    192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24
    ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 2002::/16 3fff::/20";

/// The range from which Clash, Surge and sing-box answer every name.
const USUAL_FAKE_RANGE: &str = "198.18.0.0/15";

/// A connection to one address of a host that the capsule is granted.
#[derive(Debug, Clone, Copy)]
pub struct Dial<'a> {
    /// The capability under which it is made.
    pub capability: Kind,
    /// The host and port that the guest asked for.
    pub endpoint: &'a Endpoint,
    /// The address.
    pub address: IpAddr,
    /// This machine's own addresses.
    pub own: &'a [IpAddr],
    /// The range in which a proxy on this machine stands in for names, if the operator named one.
    pub fake_range: Option<IpNet>,
}

pub(super) fn check(authority: &Authority, dial: Dial<'_>) -> Result<(), Denial> {
    static RANGES: LazyLock<[Vec<IpNet>; 3]> = LazyLock::new(|| {
        [NEVER, PRIVATE, USUAL_FAKE_RANGE]
            .map(|list| list.split_whitespace().map(|range| range.parse().expect("a range")).collect())
    });
    let Dial { capability, endpoint, own, fake_range, .. } = dial;
    let address = inner(dial.address);
    let [never, private, usually_fake] =
        RANGES.each_ref().map(|ranges| ranges.iter().any(|range| range.contains(&address)));
    let is_own = own.contains(&address) || address.is_loopback();
    let is_name = matches!(endpoint.host, Host::Name(_));
    let stands_in = is_name && !is_own && fake_range.is_some_and(|range| range.contains(&address));

    let reason = if never {
        Reason::Never("it is a link-local, metadata or reserved address, which no grant reaches")
    } else if !(private || is_own) || stands_in || authority.private().contains(endpoint) {
        return Ok(());
    } else {
        Reason::PrivateAddress { endpoint: endpoint.clone(), may_be_fake: is_name && usually_fake }
    };
    Err(Denial { capability, target: format!("{endpoint} ({})", dial.address), reason })
}

/// The IPv4 address inside a mapped, compatible or NAT64 one.
fn inner(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if v6 != Ipv6Addr::LOCALHOST => match v6.segments() {
            [0, 0, 0, 0, 0, 0 | 0xffff, ..] | [0x64, 0xff9b, 0, 0, 0, 0, ..] => {
                Ipv4Addr::from_bits(v6.to_bits() as u32).into()
            }
            _ => address,
        },
        _ => address,
    }
}
