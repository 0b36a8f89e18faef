//! Pulling from an OCI registry and pushing to one, through the broker and with the user's Docker credentials.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::Stdio;

use base64::prelude::*;
use capsule_broker::net::whole_body;
use capsule_broker::programs::Programs;
use capsule_policy::{Digest, Settings};
use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderName, Method, Request};
use serde_json::Value;
use sha2::Digest as _;
use url::Url;

use crate::download::{Downloader, Fetched};
use crate::install::{InstallCells, block_on, problem, read_text};
use crate::source::ImageName;

pub(super) const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

pub(super) struct Client<'a> {
    name: &'a ImageName,
    programs: &'a Programs,
    downloader: Downloader,
    /// The address of the repository's part of the API.
    base: String,
    authorization: Option<String>,
    pushes: bool,
}

/// This machine's, as images name it.
pub(super) fn architecture() -> &'static str {
    if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" }
}

impl<'a> Client<'a> {
    pub fn new(
        name: &'a ImageName,
        programs: &'a Programs,
        settings: &Settings,
        cells: &InstallCells,
        pushes: bool,
    ) -> io::Result<Self> {
        let base = name.format_api_url();
        Ok(Self {
            name,
            programs,
            downloader: Downloader::with_uploads(cells, settings, &base, pushes)?,
            pushes,
            base,
            authorization: None,
        })
    }

    /// The digest that the image's name stands for, and its manifest for this machine.
    pub fn manifest(&mut self) -> io::Result<(String, Value)> {
        let (digest, manifest) = self.document(&self.name.reference)?;
        let Some(platforms) = manifest["manifests"].as_array() else { return Ok((digest, manifest)) };
        let is_for = |entry: &&Value, architecture: &str| {
            entry["platform"]["architecture"] == architecture && entry["platform"]["os"] != "windows"
        };
        let own = [architecture(), "wasm"]
            .into_iter()
            .find_map(|wanted| platforms.iter().find(|entry| is_for(entry, wanted)));
        let own = own
            .and_then(|entry| entry["digest"].as_str())
            .ok_or_else(|| problem(format!("it has no build for linux/{}", architecture())))?;
        Ok((digest, self.document(&checked(own)?)?.1))
    }

    /// Writes the blob that `descriptor` names to `to`, and fails unless it has that digest.
    pub fn blob(&mut self, descriptor: &Value, limit: u64, to: &mut impl Write) -> io::Result<()> {
        let (digest, mut hash) =
            (checked(descriptor["digest"].as_str().unwrap_or_default())?, sha2::Sha256::new());
        let size = descriptor["size"]
            .as_u64()
            .filter(|size| *size <= limit)
            .ok_or_else(|| problem(format!("{digest} is over {limit} bytes")))?;
        block_on(self.get(&format!("blobs/{digest}"))?.copy(size, |piece| {
            hash.update(piece);
            to.write_all(piece)
        }))?;
        matches(&digest, &format!("sha256:{}", hex::encode(hash.finalize())))
    }

    fn document(&mut self, reference: &str) -> io::Result<(String, Value)> {
        let bytes = block_on(self.get(&format!("manifests/{reference}"))?.bytes(MAX_DOCUMENT_BYTES))?;
        let digest = format!("sha256:{}", Digest::of(&bytes));
        if reference.starts_with("sha256:") {
            matches(reference, &digest)?;
        }
        Ok((digest, serde_json::from_slice(&bytes)?))
    }

    fn get(&mut self, path: &str) -> io::Result<Fetched> {
        self.send(Method::GET, &format!("{}/{path}", self.base), (ACCEPT, MANIFEST_TYPES), &[])
    }

    /// Uploads `bytes`, and returns their descriptor.
    pub fn put_blob(&mut self, kind: &str, bytes: &[u8]) -> io::Result<Value> {
        let (start, digest) =
            (format!("{}/blobs/uploads/", self.base), format!("sha256:{}", Digest::of(bytes)));
        let begun = self.send(Method::POST, &start, (ACCEPT, "*/*"), &[])?;
        let place = begun.location().and_then(|place| Url::parse(&start).ok()?.join(place).ok());
        let mut place = place.ok_or_else(|| problem("the registry did not say where to upload"))?;
        place.query_pairs_mut().append_pair("digest", &digest);
        self.send(Method::PUT, place.as_str(), (CONTENT_TYPE, "application/octet-stream"), bytes)?;
        Ok(serde_json::json!({ "mediaType": kind, "digest": digest, "size": bytes.len() }))
    }

    pub fn put_manifest(&mut self, tag: &str, kind: &str, bytes: &[u8]) -> io::Result<()> {
        self.send(Method::PUT, &format!("{}/manifests/{tag}", self.base), (CONTENT_TYPE, kind), bytes)
            .map(drop)
    }

    fn send(
        &mut self,
        method: Method,
        url: &str,
        (name, value): (HeaderName, &str),
        body: &[u8],
    ) -> io::Result<Fetched> {
        let origin = |url: &str| Url::parse(url).ok().map(|url| url.origin());
        let is_registry = origin(url) == origin(&self.base);
        let send = |this: &Self| {
            let mut request = Request::builder().method(&method).uri(url).header(&name, value);
            if !method.is_safe() {
                request = request.header(CONTENT_LENGTH, body.len());
            }
            let authorization = this.authorization.as_deref().filter(|_| is_registry);
            block_on(this.downloader.send(request, whole_body(body.to_vec()), authorization))
        };
        let mut fetched = send(self)?;
        if let Some(challenge) = fetched.challenge().filter(|_| is_registry) {
            self.authorization = self.answer(&challenge)?;
            fetched = send(self)?;
        }
        match fetched.status() {
            401 | 403 => Err(problem(format!(
                "{0} refused it; check its name, or run `docker login {0}`",
                self.name.registry
            ))),
            _ => fetched.successful(),
        }
    }

    /// The `Authorization` that a registry's challenge asks for.
    fn answer(&self, challenge: &str) -> io::Result<Option<String>> {
        let basic = self.login()?.map(|login| format!("Basic {}", BASE64_STANDARD.encode(login)));
        let parameter = |name: &str| Some(challenge.split_once(&format!("{name}=\""))?.1.split_once('"')?.0);
        let Some(realm) = parameter("realm").filter(|_| challenge.to_lowercase().starts_with("bearer"))
        else {
            return Ok(basic);
        };
        let scope =
            format!("repository:{}:pull{}", self.name.repository, if self.pushes { ",push" } else { "" });
        let url = Url::parse_with_params(
            realm,
            [("service", parameter("service").unwrap_or_default()), ("scope", &scope)],
        )
        .map_err(io::Error::other)?;
        let fetched = block_on(self.downloader.get(url.as_str(), "application/json", basic.as_deref()))?;
        let issued: Value =
            serde_json::from_slice(&block_on(fetched.bytes(MAX_DOCUMENT_BYTES))?).unwrap_or_default();
        Ok(issued["token"]
            .as_str()
            .or(issued["access_token"].as_str())
            .map(|token| format!("Bearer {token}")))
    }

    /// `user:password` for the registry, from Docker's settings or its credential helper.
    fn login(&self) -> io::Result<Option<Vec<u8>>> {
        let folder = capsule_os::env::var("DOCKER_CONFIG")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".docker")));
        let Some(path) = folder.map(|folder| folder.join("config.json")).filter(|path| path.exists()) else {
            return Ok(None);
        };
        let config: Value = serde_json::from_str(&read_text(&path)?)
            .map_err(|_| problem(format!("{} is not valid JSON", path.display())))?;
        let key = if self.name.registry == "docker.io" {
            "https://index.docker.io/v1/"
        } else {
            &self.name.registry
        };
        let written = [key, &format!("https://{key}")]
            .into_iter()
            .find_map(|key| config["auths"][key]["auth"].as_str());
        let helper = config["credHelpers"][key]
            .as_str()
            .or(config["credsStore"].as_str().filter(|_| written.is_none()));
        let Some(helper) = helper else {
            return Ok(written.and_then(|login| BASE64_STANDARD.decode(login).ok()));
        };
        let Ok(mut helper) = self.programs.command(format!("docker-credential-{helper}").as_ref()) else {
            return Ok(None);
        };
        let mut helper =
            helper.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        helper.stdin.take().map(|mut input| input.write_all(key.as_bytes())).transpose()?;
        let found: Value = serde_json::from_slice(&helper.wait_with_output()?.stdout).unwrap_or_default();
        Ok(found["Username"]
            .as_str()
            .zip(found["Secret"].as_str())
            .map(|(user, secret)| format!("{user}:{secret}").into()))
    }
}

/// `digest`, if it is a SHA-256 and so can go into an address.
fn checked(digest: &str) -> io::Result<String> {
    let parsed = digest.strip_prefix("sha256:").and_then(|hex| hex.parse::<Digest>().ok());
    parsed
        .map(|digest| format!("sha256:{digest}"))
        .ok_or_else(|| problem("its manifest has a digest that is no SHA-256"))
}

fn matches(wanted: &str, found: &str) -> io::Result<()> {
    if wanted == found {
        Ok(())
    } else {
        Err(problem(format!("the registry sent bytes with the digest {found} for {wanted}")))
    }
}
