//! Finds private keys, tokens and passwords in the content of a small file.
//!
//! One pass finds every marker, and only the text around a marker is examined. A rule rejects whatever looks like a
//! placeholder, a reference or an identifier, since a false match makes an ordinary file unreadable.

mod literals;

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::LazyLock;

use aho_corasick::AhoCorasick;

use self::literals::{
    find_assigned_value, find_url_password, is_generated_secret, is_password, is_placeholder, take_while,
};

/// A larger file is not scanned.
pub const MAX_SCANNED_BYTES: u64 = 256 << 10;

/// The prefix that an issuer gives its tokens, and the minimum number of characters that follow it.
const TOKEN_FORMATS: [(&str, usize); 32] = [
    ("ghp_", 36),
    ("gho_", 36),
    ("ghu_", 36),
    ("ghs_", 36),
    ("ghr_", 36),
    ("github_pat_", 60),
    ("glpat-", 20),
    ("xoxb-", 40),
    ("xoxp-", 40),
    ("xapp-", 40),
    ("sk-ant-", 40),
    ("sk-proj-", 40),
    ("sk-or-", 40),
    ("sk_live_", 24),
    ("rk_live_", 24),
    ("npm_", 36),
    ("pypi-Ag", 50),
    ("AKIA", 16),
    ("ASIA", 16),
    ("GOCSPX-", 28),
    ("hf_", 34),
    ("dop_v1_", 64),
    ("shpat_", 32),
    ("sntrys_", 40),
    ("sntryu_", 40),
    ("ntn_", 40),
    ("lin_api_", 40),
    ("dckr_pat_", 27),
    ("hvs.", 24),
    ("gsk_", 48),
    ("sbp_", 40),
    ("sk-svcacct-", 40),
];
/// The endings of the keys whose value is a password, which may be short.
const PASSWORD_KEYS: [&str; 4] = ["password", "passwd", "passphrase", "pwd"];
/// The endings of the keys whose value is a generated secret.
const SECRET_KEYS: [&str; 16] = [
    "secret",
    "token",
    "apikey",
    "api_key",
    "api-key",
    "accesskey",
    "access_key",
    "secretkey",
    "secret_key",
    "secret_key_base",
    "privatekey",
    "private_key",
    "accountkey",
    "_auth",
    "\"auth",
    "client-key-data",
];
/// A key that one of these precedes names something public, another secret or a package.
const PUBLIC_KEY_PREFIXES: [&str; 3] = ["publickey", "existing", "/"];
const BACKUP_ENDINGS: [&str; 7] = ["~", ".bak", ".backup", ".old", ".orig", ".save", ".tmp"];
/// A path with one of these components holds no configuration that is in use.
pub(super) const SAMPLE_DIRECTORIES: [&str; 13] = [
    "test",
    "unittests",
    "tests",
    "__tests__",
    "spec",
    "testdata",
    "fixtures",
    "__fixtures__",
    "__snapshots__",
    "example",
    "examples",
    "docs",
    "locales",
];

/// What a file holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finding {
    /// A private key in PEM, OpenPGP's, PuTTY's or age's format.
    PrivateKey,
    /// A token or a password.
    Secret,
}

#[derive(Clone, Copy)]
enum Marker {
    PemHeader,
    PuttyKey,
    AgeKey,
    Url,
    Token {
        prefix: &'static str,
        min_length: usize,
    },
    /// Text that the rest of a token follows directly.
    TokenInfix,
    /// The private member of a JSON Web Key.
    JwkMember,
    PasswordKey,
    SecretKey,
}

static MARKERS: LazyLock<(AhoCorasick, Vec<Marker>)> = LazyLock::new(|| {
    let fixed = [
        ("-----BEGIN ", Marker::PemHeader),
        ("Private-Lines: ", Marker::PuttyKey),
        ("AGE-SECRET-KEY-1", Marker::AgeKey),
        ("://", Marker::Url),
        ("Bearer ", Marker::TokenInfix),
        ("T3BlbkFJ", Marker::TokenInfix),
        ("\"d\"", Marker::JwkMember),
    ];
    let (patterns, markers): (Vec<_>, Vec<_>) = (fixed.into_iter())
        .chain(TOKEN_FORMATS.map(|(prefix, min_length)| (prefix, Marker::Token { prefix, min_length })))
        .chain(PASSWORD_KEYS.map(|key| (key, Marker::PasswordKey)))
        .chain(SECRET_KEYS.map(|key| (key, Marker::SecretKey)))
        .unzip();
    let automaton = AhoCorasick::builder().ascii_case_insensitive(true).build(patterns);
    (automaton.expect("the patterns are few and short"), markers)
});

/// Whether the file name `name`, in lower case, is that of a configuration file.
pub(super) fn is_configuration(name: &str) -> bool {
    const EXTENSIONS: [&str; 14] = [
        "json",
        "jsonc",
        "json5",
        "yaml",
        "yml",
        "toml",
        "ini",
        "cfg",
        "cnf",
        "conf",
        "config",
        "properties",
        "xml",
        "plist",
    ];
    const SCRIPT_STEMS: [&str; 4] = ["wp-config", "settings", "local_settings", "secrets"];
    let name = strip_backup_ending(name);
    let (stem, extension) = name.rsplit_once('.').unwrap_or((name, ""));
    EXTENSIONS.contains(&extension) || (["php", "py"].contains(&extension) && SCRIPT_STEMS.contains(&stem))
}

pub(super) fn strip_backup_ending(name: &str) -> &str {
    BACKUP_ENDINGS.iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(name)
}

/// Scans `content`, which is that of a file called `file_name`.
pub fn scan_content(file_name: &str, content: &[u8]) -> Option<Finding> {
    let text = decode_text(content);
    let findings: Vec<_> = find_credentials(file_name, &text).map(|(finding, _)| finding).collect();
    [Finding::PrivateKey, Finding::Secret].into_iter().find(|finding| findings.contains(finding))
}

/// Whether `content` has a credential that `baseline`, another version of the file `file_name`, does not have.
pub fn has_new_credential(file_name: &str, content: &[u8], baseline: &[u8]) -> bool {
    let (text, baseline) = (decode_text(content), decode_text(baseline));
    let known: HashSet<_> = find_credentials(file_name, &baseline).map(|(_, value)| value).collect();
    find_credentials(file_name, &text).any(|(_, value)| !known.contains(value))
}

fn decode_text(content: &[u8]) -> Cow<'_, [u8]> {
    match content {
        // Every marker is ASCII.
        [0xff, 0xfe, utf16 @ ..] | [0xfe, 0xff, utf16 @ ..] => {
            utf16.iter().copied().filter(|byte| *byte != 0).collect()
        }
        [0xef, 0xbb, 0xbf, text @ ..] | text => text.into(),
    }
}

/// Lists each credential in `text`, with its value or the start of it.
fn find_credentials<'a>(
    file_name: &str,
    text: &'a [u8],
) -> impl Iterator<Item = (Finding, &'a [u8])> + use<'a> {
    /// How much text after a marker is examined.
    const CONTEXT_BYTES: usize = 512;
    let ((automaton, markers), is_configuration) = (&*MARKERS, is_configuration(&file_name.to_lowercase()));
    // A database or an archive would become unusable as soon as it stored a token.
    let is_binary = text[..text.len().min(8000)].contains(&0);
    let has_jwk = LazyLock::new(move || text.windows(5).any(|window| window == b"\"kty\""));
    automaton.find_overlapping_iter(text).filter_map(move |found| {
        let (before, key) = (&text[..found.start()], &text[found.range()]);
        let after = &text[found.end()..text.len().min(found.end() + CONTEXT_BYTES)];
        let find_value = || {
            let is_public = PUBLIC_KEY_PREFIXES.iter().any(|prefix| {
                before[before.len().saturating_sub(prefix.len())..].eq_ignore_ascii_case(prefix.as_bytes())
            });
            find_assigned_value(before, key, after, is_configuration).filter(|_| !is_public)
        };
        let key_finding = Some((Finding::PrivateKey, after));
        let secret = match markers[found.pattern()] {
            Marker::PemHeader => return key_finding.filter(|_| is_pem_key(before, after)),
            Marker::PuttyKey | Marker::AgeKey => return key_finding.filter(|_| has_base64_run(after)),
            _ if is_binary => None,
            Marker::Url => find_url_password(after).filter(|value| is_password(value)),
            Marker::Token { prefix, min_length } => find_token_body(prefix, after, min_length).filter(|_| {
                key == prefix.as_bytes() && !before.last().is_some_and(u8::is_ascii_alphanumeric)
            }),
            Marker::TokenInfix => {
                Some(take_while(after, |byte| byte.is_ascii_alphanumeric() || b"._-+/=".contains(&byte)))
                    .filter(|value| is_generated_secret(value, 20))
            }
            Marker::JwkMember => find_value().filter(|value| is_generated_secret(value, 40) && *has_jwk),
            Marker::PasswordKey if is_configuration => find_value().filter(|value| is_password(value)),
            Marker::PasswordKey => find_value().filter(|value| is_generated_secret(value, 12)),
            Marker::SecretKey => find_value().filter(|value| is_generated_secret(value, 16)),
        };
        secret.map(|value| (Finding::Secret, value))
    })
}

/// A header alone is a key only at the start of a file. Elsewhere it may be a parser's string constant.
fn is_pem_key(before: &[u8], after: &[u8]) -> bool {
    let label = take_while(after, |byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b' ');
    (label.ends_with(b"PRIVATE KEY") || label.ends_with(b"PRIVATE KEY BLOCK"))
        && (before.trim_ascii().is_empty() || has_base64_run(after))
}

/// Whether key material starts within the few lines that headers may take.
fn has_base64_run(text: &[u8]) -> bool {
    const MIN_RUN_LENGTH: usize = 40;
    const MAX_OFFSET: usize = 200;
    let runs = text[..text.len().min(MAX_OFFSET + MIN_RUN_LENGTH)]
        .split(|byte| !byte.is_ascii_alphanumeric() && !b"+/".contains(byte));
    runs.into_iter().any(|run| run.len() >= MIN_RUN_LENGTH && run.iter().any(u8::is_ascii_digit))
}

fn find_token_body<'a>(prefix: &str, text: &'a [u8], min_length: usize) -> Option<&'a [u8]> {
    const MIN_DISTINCT_BYTES: usize = 10;
    // A prefix as short as `npm_` also starts ordinary identifiers, which have further underscores.
    let has_separators = prefix.len() > 4;
    let body =
        take_while(text, |byte| byte.is_ascii_alphanumeric() || (has_separators && b"_-".contains(&byte)));
    let has_valid_format = match prefix {
        "AKIA" | "ASIA" => body.len() == min_length && !body.iter().any(u8::is_ascii_lowercase),
        _ => body.len() >= min_length,
    };
    (has_valid_format && HashSet::<&u8>::from_iter(body).len() >= MIN_DISTINCT_BYTES && !is_placeholder(body))
        .then_some(body)
}
