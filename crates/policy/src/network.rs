//! Hosts and ports, and the patterns of `net` and `net_connect`.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::syntax::{InvalidValue, serde_as_text};

/// A host in its one canonical spelling: lower-case ASCII without a trailing dot, or an address.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Host {
    /// A DNS name.
    Name(String),
    /// An IP address, however it was written.
    Address(IpAddr),
}

/// A host and a port.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Endpoint {
    /// The host.
    pub host: Host,
    /// The TCP port.
    pub port: u16,
}

/// The hosts that one `net` capability covers.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum HostPattern {
    /// `*`: every host.
    Any,
    /// This host and its subdomains, except those under a public suffix.
    Under(Host),
    /// `exact:HOST`: this host alone.
    Exact(Host),
}

/// The endpoints that one `net_connect` capability covers: `host:port` or `host:*`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct EndpointPattern {
    /// The exact host.
    pub host: Host,
    /// The port, or `None` for all of them.
    pub port: Option<u16>,
}

/// A host that gets a secret: `host`, or `host:port` where the port is not 443.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SecretHost {
    /// The exact host.
    pub host: Host,
    /// The port, if one is named.
    pub port: Option<u16>,
}

impl SecretHost {
    /// Whether a request to `endpoint` gets the secret. The operator also names a port by approving
    /// it as private, which `is_private` says.
    pub fn matches(&self, endpoint: &Endpoint, is_private: bool) -> bool {
        self.host == endpoint.host
            && self.port.map_or(endpoint.port == 443 || is_private, |port| port == endpoint.port)
    }
}

impl Host {
    /// Whether anyone can register a name under it, as under `com` or `github.io`.
    pub fn is_public_suffix(&self) -> bool {
        matches!(self, Self::Name(name) if public_suffix_len(name) == name.len())
    }
    /// The host that a client would connect to for `url`.
    pub fn of(url: &url::Url) -> Result<Self, InvalidValue> {
        url.host_str().unwrap_or_default().parse()
    }
}

/// The length of the public suffix that `name` ends in, or 0 for a private name such as `localhost`.
fn public_suffix_len(name: &str) -> usize {
    use psl::Psl;
    psl::List
        .suffix(name.as_bytes())
        .filter(psl::Suffix::is_known)
        .map_or(0, |suffix| suffix.as_bytes().len())
}

impl HostPattern {
    /// Whether every host that `other` matches is matched by `self`.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Any, _) => true,
            (Self::Under(own), Self::Under(other) | Self::Exact(other)) if own == other => true,
            (
                Self::Under(Host::Name(parent)),
                Self::Under(Host::Name(name)) | Self::Exact(Host::Name(name)),
            ) => {
                name.strip_suffix(parent.as_str()).is_some_and(|rest| rest.ends_with('.'))
                    && public_suffix_len(name) < parent.len()
            }
            _ => self == other,
        }
    }
}

impl EndpointPattern {
    /// Whether every endpoint that `other` matches is matched by `self`.
    pub fn covers(&self, other: &Self) -> bool {
        self.host == other.host && (self.port.is_none() || self.port == other.port)
    }
}

impl FromStr for Host {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let invalid = |why| InvalidValue::new(text, "a host", why);
        if let Ok(address) = text.parse() {
            return Ok(Self::Address(address));
        }
        let label = |label: &str| {
            !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        match url::Host::parse(text) {
            Ok(url::Host::Ipv4(address)) => Ok(Self::Address(address.into())),
            Ok(url::Host::Ipv6(address)) => Ok(Self::Address(address.into())),
            Ok(url::Host::Domain(name)) => match name.strip_suffix('.').unwrap_or(&name) {
                name if name.contains('*') => Err(invalid("DNS wildcards are not supported")),
                name if name.len() <= 253 && name.split('.').all(label) => Ok(Self::Name(name.into())),
                _ => Err(invalid("it is not a valid DNS name")),
            },
            Err(_) => Err(invalid("give a bare name such as api.example.com, with no scheme, port or path")),
        }
    }
}

impl FromStr for HostPattern {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text.strip_prefix("exact:") {
            Some(host) => host.parse().map(Self::Exact),
            None if text == "*" => Ok(Self::Any),
            None => text.parse().map(Self::Under),
        }
    }
}

impl FromStr for SecretHost {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text.parse() {
            Err(_) if text.contains(':') && !text.contains('/') => {
                text.parse().map(|Endpoint { host, port }| Self { host, port: Some(port) })
            }
            host => Ok(Self { host: host?, port: None }),
        }
    }
}

impl fmt::Display for SecretHost {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.host.fmt(to)?;
        self.port.map_or(Ok(()), |port| write!(to, ":{port}"))
    }
}

impl FromStr for EndpointPattern {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let invalid = |why| InvalidValue::new(text, "a host:port", why);
        let (host, port) = text.rsplit_once(':').ok_or_else(|| invalid("the port is missing"))?;
        let port = match port {
            "*" => None,
            _ => Some(port.parse().map_err(|_| invalid("the port is a number up to 65535"))?),
        };
        Ok(Self { host: host.parse()?, port })
    }
}

impl FromStr for Endpoint {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let EndpointPattern { host, port } = text.parse()?;
        let port = port.ok_or_else(|| InvalidValue::new(text, "a host:port", "name one port"))?;
        Ok(Self { host, port })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(to),
            Self::Address(IpAddr::V4(address)) => address.fmt(to),
            Self::Address(IpAddr::V6(address)) => write!(to, "[{address}]"),
        }
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => to.write_str("*"),
            Self::Under(host) => host.fmt(to),
            Self::Exact(host) => write!(to, "exact:{host}"),
        }
    }
}

impl fmt::Display for EndpointPattern {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => write!(to, "{}:{port}", self.host),
            None => write!(to, "{}:*", self.host),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(to, "{}:{}", self.host, self.port)
    }
}

serde_as_text!(Host, Endpoint, SecretHost);

/// An HTTP proxy, written as `http://[user:password@]host:port`.
#[derive(Clone, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Proxy {
    /// Where it listens.
    pub endpoint: Endpoint,
    /// `user:password`, if it wants them.
    pub credentials: Option<Vec<u8>>,
}

impl TryFrom<String> for Proxy {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        const FORM: &str = "a proxy is written as http://[user:password@]host:port";
        let url = url::Url::parse(&text).ok().filter(|url| url.scheme() == "http").ok_or(FORM)?;
        let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        Ok(Self {
            endpoint: Endpoint { host: Host::of(&url).map_err(|_| FORM)?, port: url.port().unwrap_or(80) },
            credentials: (login != ":").then(|| percent_encoding::percent_decode_str(&login).collect()),
        })
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        to.debug_tuple("Proxy").field(&self.endpoint).finish_non_exhaustive()
    }
}
