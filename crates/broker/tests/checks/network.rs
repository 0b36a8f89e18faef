//! Connections and HTTP, to loopback servers.

use base64::prelude::*;
use capsule_broker::Network;
use capsule_broker::net::{Body, Route};
use capsule_broker::{Refusal, placeholder};
use capsule_policy::{Endpoint, Settings};
use rustix::io::Errno;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{ALLOWED, DENIED, errno, secret};
use capsule_testkit::Rig;

async fn text(response: http::Response<Body>) -> Result<String, Refusal> {
    let body = http_body_util::BodyExt::collect(response.into_body()).await.unwrap();
    Ok(String::from_utf8(body.to_bytes().into()).unwrap())
}

/// A loopback server that answers each request with its head. The query `STATUS=URL` redirects.
async fn mirror() -> Endpoint {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = listener.local_addr().unwrap().to_string().parse().unwrap();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                let mut head = Vec::new();
                while stream.read_buf(&mut head).await.is_ok_and(|read| read > 0) {
                    if !head.ends_with(b"\r\n\r\n") {
                        continue;
                    }
                    let head = String::from_utf8(std::mem::take(&mut head)).unwrap();
                    let query = head.split([' ', '?']).nth(2).and_then(|query| query.split_once('='));
                    let ((status, location), upper) = (query.unwrap_or(("200", "/")), head.to_uppercase());
                    let body = format!("{upper}{head}at {}", stream.local_addr().unwrap());
                    let answer = format!(
                        "HTTP/1.1 {status} A\r\nlocation: {location}\r\ncontent-length: {}\r\n\r\n{body}",
                        body.len()
                    );
                    _ = stream.write_all(answer.as_bytes()).await;
                }
            });
        }
    });
    endpoint
}

#[tokio::test]
async fn a_connection_needs_its_grant_and_a_private_address_the_operators_word() {
    let endpoint = mirror().await;
    let both = "net = ['127.0.0.1']\nnet_connect = ['127.0.0.1:*']";
    for (grants, is_approved, expected) in [(both, true, ALLOWED), (both, false, DENIED), ("", true, DENIED)]
    {
        let mut rig = Rig::new(grants);
        rig.config.authority = rig
            .config
            .authority
            .allowing_private(is_approved.then(|| endpoint.clone()).into_iter().collect());
        rig.config.limits.max_connections = 2;
        let (broker, request) =
            (rig.broker(), http::Request::get(format!("http://{endpoint}/")).body(Body::default()).unwrap());
        let connections = [broker.connect(&endpoint).await, broker.connect(&endpoint).await];
        assert_eq!(errno(broker.connect(&endpoint).await), expected.or(Some(Errno::NOSPC)));
        assert_eq!(connections.map(errno), [expected; 2]);
        assert_eq!(errno(broker.connect(&endpoint).await), expected);
        assert_eq!(errno(broker.http(request).await), expected);
        assert_eq!(errno(broker.admit_http(&endpoint).await), DENIED.filter(|_| !is_approved));
        assert_eq!(broker.route(&endpoint), (!grants.is_empty()).then_some(Route::Tcp));
    }
    assert_eq!(Rig::new("net = ['127.0.0.1']").broker().route(&endpoint), Some(Route::Http));
}

#[tokio::test]
async fn a_request_is_for_its_own_host_alone_and_so_is_a_secret() {
    let (endpoint, mut rig) = (mirror().await, Rig::new("net = ['127.0.0.1']"));
    rig.config.authority = rig.config.authority.allowing_private([endpoint.clone()].into());
    rig.config.limits.connect_timeout_ms = 1000;
    rig.secrets = vec![secret("OWN", "127.0.0.1"), secret("OTHER", "a.test")];
    let send = async |method: &str, url: &str, headers: &[(&str, &str)]| {
        let request = headers
            .iter()
            .fold(http::Request::builder().method(method).uri(url), |request, (name, value)| {
                request.header(*name, *value)
            });
        text(rig.broker().http(request.body(Body::default()).unwrap()).await?).await
    };
    let (url, keys) = (
        format!("http://{endpoint}/"),
        rig.secrets.iter().map(|secret| placeholder(&secret.name)).collect::<Vec<_>>().join(" "),
    );
    let seen =
        send("GET", &url, &[("host", "127.0.0.1"), ("key", &keys), ("range", "bytes=0-1"), ("upgrade", "a")])
            .await
            .unwrap();
    assert!(
        seen.contains("VALUE-OF-OWN") && !seen.contains("value-of-OWN") && !seen.contains("VALUE-OF-OTHER"),
        "{seen}"
    );
    assert!(
        !seen.contains("range") && !seen.contains("upgrade") && seen.contains("accept-encoding: identity"),
        "{seen}"
    );
    assert_eq!(
        [send("GET", &url, &[("host", "a.test")]).await, send("CONNECT", &url, &[]).await].map(errno),
        [DENIED; 2]
    );
    assert!(send("GET", &format!("https://{endpoint}/"), &[("key", &keys)]).await.is_err());
    let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("user:{keys}")));
    let swapped = BASE64_STANDARD.encode("user:value-of-OWN").to_uppercase();
    assert!(send("GET", &url, &[("authorization", &basic)]).await.unwrap().contains(&swapped[..20]));
    let elsewhere = send("GET", &format!("http://{}/", mirror().await), &[("key", &keys)]).await;
    assert!(elsewhere.is_err_and(|refusal: Refusal| refusal.to_string().contains("only over TLS")));
}

#[tokio::test]
async fn an_approved_private_host_is_not_handed_to_the_proxy() {
    let ([endpoint, proxy], mut rig) =
        ([mirror().await, mirror().await], Rig::new("net_connect = ['127.0.0.1:*']"));
    let upstream_proxy = Some(format!("http://{proxy}").try_into().unwrap());
    rig.config.network = Network::new(Settings { upstream_proxy, ..Settings::default() }).into();
    rig.config.authority = rig.config.authority.allowing_private([endpoint.clone()].into());
    let connection = rig.broker().connect(&endpoint).await.unwrap();
    assert_eq!(connection.socket().peer_addr().unwrap().port(), endpoint.port);
}

#[test]
fn web_ports_are_inspected_unless_a_grant_names_them() {
    for (connect, port, expected) in
        [("*", 443, Route::Http), ("443", 443, Route::Tcp), ("*", 444, Route::Tcp)]
    {
        let rig = Rig::new(&format!("net = ['a.test']\nnet_connect = ['a.test:{connect}']"));
        assert_eq!(rig.broker().route(&format!("a.test:{port}").parse().unwrap()), Some(expected));
    }
}

#[test]
fn a_fake_ip_means_its_own_name_and_their_number_is_bounded() {
    let rig = Rig::new("net = ['test']");
    let broker = rig.broker();
    let addresses: Vec<_> = (0..4096).map(|n| broker.fake_ip(&format!("n{n}.test")).unwrap()).collect();
    assert_eq!(broker.endpoint_at((addresses[7], 1).into()).to_string(), "n7.test:1");
    assert_eq!(broker.fake_ip("n7.test").unwrap(), addresses[7]);
    assert_eq!(errno(broker.fake_ip("more.test")), Some(Errno::NOSPC));
}

#[tokio::test]
async fn a_redirect_is_judged_afresh_and_credentials_stay_with_their_origin() {
    let ([first, second, unapproved], mut rig) =
        ([mirror().await, mirror().await, mirror().await], Rig::new("net = ['127.0.0.1']"));
    rig.config.authority = rig.config.authority.allowing_private([first.clone(), second.clone()].into());
    let broker = rig.broker();
    let send = async |method: &str, status: u16, to: &Endpoint| {
        let request =
            http::Request::builder().method(method).uri(format!("http://{first}/?{status}=http://{to}/"));
        text(
            broker
                .http_following(request.header("authorization", "key").body(Body::default()).unwrap())
                .await?,
        )
        .await
    };
    for (method, status, to, start, has_key) in [
        ("GET", 302, &first, "GET / ", true),
        ("GET", 307, &second, "GET / ", false),
        ("POST", 302, &second, "GET / ", false),
        ("PUT", 303, &second, "GET / ", false),
        ("PUT", 302, &second, "PUT /?", true),
        ("POST", 307, &second, "POST /?", true),
        ("GET", 200, &second, "GET /?", true),
    ] {
        let seen = send(method, status, to).await.unwrap();
        assert!(seen.starts_with(start) && seen.contains("key") == has_key, "{method} {status}: {seen}");
        assert!(seen.ends_with(&format!("at {}", if start == "GET / " { to } else { &first })), "{seen}");
    }
    assert_eq!(errno(send("GET", 302, &unapproved).await), DENIED);
}
