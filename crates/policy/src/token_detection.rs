//! Heuristics that distinguish a token from a setting in a variable, an argument or a URL.
//! An ambiguous value counts as a token, which the operator can override.

use crate::EnvName;

/// The suffixes of the words that name a token, as in `GITHUB_TOKEN` and `--apiKey`.
const TOKEN_SUFFIXES: &[&str] = &[
    "token",
    "secret",
    "key",
    "password",
    "passwd",
    "passphrase",
    "credential",
    "credentials",
    "cookie",
    "authorization",
    "mnemonic",
];
/// A name with one of these endings is a setting that concerns a token, or is an identifier.
const SETTING_SUFFIXES: &[&str] = &["type", "mode", "method", "limit", "timeout", "scopes", "project_key"];
const TOKEN_WORDS: &[&str] =
    &["pat", "pass", "pwd", "auth", "dsn", "jwt", "bearer", "header", "headers", "webhook"];

/// The name that [`replace_url_tokens`] reports for a token in a path segment.
pub const PATH_TOKEN_NAME: &str = "path_key";

/// Returns whether `value` seems to hold a token. `name` is its variable, option or parameter, and may be empty.
pub fn is_token(name: &str, value: &str) -> bool {
    let literal = strip_references(value);
    if literal.len() < value.len() {
        // The referenced secret explains `name`, so only the literal text is evidence.
        return url_password(&literal).is_some_and(|password| !password.is_empty())
            || list_pairs(&literal).any(|(name, value)| is_token_name(name) && !value.is_empty())
            || has_random_run(&literal)
            || has_uuid_in_url(&literal);
    }
    // Oracle's connection strings are `user/password@host`.
    let has_login = name.to_lowercase().contains("connect") && value.contains('@');
    !["", "true", "false"].contains(&value) && (is_token_name(name) || has_login || has_token_syntax(value))
}

/// Returns whether `value` has a run of at least 20 ASCII characters that mixes letters and digits.
pub fn has_random_run(value: &str) -> bool {
    value.split(|c: char| !c.is_ascii_alphanumeric()).any(|run| {
        run.len() >= 20 && run.contains(|c: char| c.is_ascii_digit()) && run.contains(char::is_alphabetic)
    })
}

/// Returns whether `url` has a password, a token as its user name, or a query parameter that is named like a token.
pub fn has_url_credentials(url: &str) -> bool {
    let query = url.split('#').next().and_then(|url| url.split_once("://")?.1.split_once('?'));
    let has_token_parameter = |(_, query): (&str, &str)| {
        url::form_urlencoded::parse(query.as_bytes())
            .any(|(name, value)| is_token_name(&name) && is_token(&name, &value))
    };
    url_password(url).is_some()
        || url_userinfo(url).is_some_and(has_random_run)
        || query.is_some_and(has_token_parameter)
}

/// Calls `replace(name, token)` for each token in the path or the query of `url`, and substitutes its result.
/// `None` keeps the token.
pub fn replace_url_tokens(url: &str, mut replace: impl FnMut(&str, &str) -> Option<String>) -> String {
    let (url, fragment) = url.split_at(url.find('#').unwrap_or(url.len()));
    let (address, query) = url.split_at(url.find('?').unwrap_or(url.len()));
    let path_start = address.match_indices('/').nth(2).map_or(address.len(), |(index, _)| index);
    let (origin, path) = address.split_at(path_start);
    // In a variable a UUID is usually an identifier. In a server's URL it is usually the only credential.
    let is_url_token = |name: &str, value: &str| is_token(name, value) || has_uuid(value);
    let mut result = origin.to_owned();
    for segment in path.split('/').skip(1) {
        let replacement = is_url_token("", segment).then(|| replace(PATH_TOKEN_NAME, segment)).flatten();
        result += &format!("/{}", replacement.as_deref().unwrap_or(segment));
    }
    for (index, field) in query.split('&').enumerate() {
        let (separator, field) = if index == 0 { field.split_at(field.len().min(1)) } else { ("&", field) };
        let (name, value) = url::form_urlencoded::parse(field.as_bytes()).next().unwrap_or_default();
        let (prefix, name, value) = match field.find('=') {
            // The `=` is Base64 padding.
            Some(_) if value.trim_matches('=').is_empty() && has_random_run(&name) => ("", "", field),
            Some(equals) => (&field[..=equals], &*name, &*value),
            None => ("", "", &*name),
        };
        let replacement = is_url_token(name, value).then(|| replace(name, value)).flatten();
        result += separator;
        result += &replacement.map_or_else(|| field.to_owned(), |text| format!("{prefix}{text}"));
    }
    result + fragment
}

/// Returns `text` with `***` in place of each token in each of its URLs.
pub fn redact_urls(text: &str) -> String {
    text.split(' ').map(redact_url).collect::<Vec<_>>().join(" ")
}

fn redact_url(word: &str) -> String {
    let Some((scheme, rest)) = word.split_once("://") else { return word.to_owned() };
    // The path of a package or of a packed capsule may hold a commit or a digest.
    let is_server = ["http", "https"].contains(&scheme.trim_start_matches(|c: char| !c.is_alphabetic()))
        && !rest.split(['?', '#']).next().is_some_and(|address| address.ends_with(".capsule"));
    let url = match url_userinfo(word).filter(|_| has_url_credentials(word)) {
        Some(userinfo) => format!("{scheme}://***{}", &rest[userinfo.len()..]),
        None => word.to_owned(),
    };
    replace_url_tokens(&url, |name, _| (is_server || name != PATH_TOKEN_NAME).then(|| "***".to_owned()))
}

/// Returns `value` without its `${KEY}` references to secrets.
fn strip_references(value: &str) -> String {
    let mut parts = value.split("${");
    let mut literal = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        match part.split_once('}').filter(|(name, _)| name.parse::<EnvName>().is_ok()) {
            Some((_, rest)) => literal += rest,
            None => literal += &format!("${{{part}"),
        }
    }
    literal
}

fn is_token_name(name: &str) -> bool {
    let name = name.to_lowercase();
    let is_token_word = |word: &str| {
        TOKEN_WORDS.contains(&word) || TOKEN_SUFFIXES.iter().any(|suffix| word.ends_with(suffix))
    };
    !SETTING_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
        && name.split(|c: char| !c.is_ascii_alphabetic()).any(is_token_word)
}

fn has_token_syntax(value: &str) -> bool {
    url_password(value).is_some()
        || list_pairs(value).any(|(name, _)| is_token_name(name))
        || has_random_run(value)
        || has_uuid_in_url(value)
}

/// Returns whether `value` has an HTTP URL with a UUID in its path or its query.
fn has_uuid_in_url(value: &str) -> bool {
    ["http://", "https://"].into_iter().flat_map(|scheme| value.split(scheme).skip(1)).any(|rest| {
        let url = rest.split([' ', '"', '#']).next().unwrap_or(rest);
        url.split_once(['/', '?']).is_some_and(|(_, path_and_query)| has_uuid(path_and_query))
    })
}

/// Lists the name-value pairs of a query string, a connection string, JSON or a shell command.
fn list_pairs(value: &str) -> impl Iterator<Item = (&str, &str)> {
    value.split(['?', '&', ';', ',', ' ']).filter_map(|part| part.split_once(['=', ':']))
}

fn url_userinfo(url: &str) -> Option<&str> {
    Some(url.split_once("://")?.1.split('/').next()?.rsplit_once('@')?.0)
}

fn url_password(url: &str) -> Option<&str> {
    Some(url_userinfo(url)?.split_once(':')?.1)
}

fn has_uuid(value: &str) -> bool {
    const PATTERN: &[u8] = b"xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
    let matches_byte = |(byte, expected): (&u8, &u8)| {
        if *expected == b'-' { *byte == b'-' } else { byte.is_ascii_hexdigit() }
    };
    value.as_bytes().windows(PATTERN.len()).any(|window| window.iter().zip(PATTERN).all(matches_byte))
}
