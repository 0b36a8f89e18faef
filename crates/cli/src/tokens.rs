//! Finding tokens in variables and arguments, and masking them on screens.

mod extractor;
mod syntax;

use capsule_host::policy::EnvName;
pub use capsule_host::policy::token_detection::redact_urls;
use capsule_host::policy::token_detection::{self, has_random_run};

pub use self::extractor::{TokenExtractor, format_reference};
pub use self::syntax::{derive_variable_name, parse_secret_hosts};

/// As [`token_detection::is_token`], except that a path is never a token.
pub fn is_token(name: &str, value: &str) -> bool {
    !is_path(value) && token_detection::is_token(name, value)
}

/// Each argument that seems to hold a token: its position, the option that it belongs to, and the token.
pub fn in_arguments(args: &[String]) -> Vec<(usize, String, String)> {
    let before = [""].into_iter().chain(args.iter().map(String::as_str));
    let found = args.iter().zip(before).enumerate().filter_map(|(index, (word, before))| {
        let token = token_in(word, before)?;
        let option = word.strip_suffix(token).filter(|start| !start.is_empty()).or(find_option_name(before));
        Some((index, option.unwrap_or_default().trim_matches(['-', '=']).to_owned(), token.to_owned()))
    });
    found.collect()
}

/// The end of the argument `word` that seems to be a token. It follows the argument `before`.
fn token_in<'a>(word: &'a str, before: &str) -> Option<&'a str> {
    let (name, value) = match word.split_once('=') {
        Some((name, value))
            if !name.contains(':')
                && (word.starts_with('-') || !value.contains(';'))
                && !value.trim_matches('=').is_empty() =>
        {
            (name, value)
        }
        _ if word.starts_with('-') => return None,
        _ => (find_option_name(before).unwrap_or_default(), word),
    };
    is_token(name, value).then_some(value)
}

/// Returns `argument` if it is an option whose value is the next argument.
fn find_option_name(argument: &str) -> Option<&str> {
    Some(argument).filter(|argument| argument.starts_with('-') && !argument.contains('='))
}

/// A short value would be found by chance.
pub fn appears_in(text: &str, token: &str) -> bool {
    token.len() >= 6 && text.contains(token)
}

pub fn masked(text: String, tokens: &[(EnvName, String)]) -> String {
    tokens.iter().fold(text, |text, (name, value)| match appears_in(&text, value) {
        true => text.replace(value, &format!("[{name}]")),
        false => text,
    })
}

fn is_path(value: &str) -> bool {
    ["./", "../", "~/"].iter().any(|start| value.starts_with(start))
        // A key in Base64 can start with a slash too.
        || value.starts_with('/') && (!has_random_run(value) || std::path::Path::new(value).exists())
}

/// `args` for a screen, with stars in place of each token.
pub fn masked_arguments(args: &[String]) -> Vec<String> {
    let before = [""].into_iter().chain(args.iter().map(String::as_str));
    let mask = |(word, before): (&String, &str)| match token_in(word, before) {
        Some(token) => format!("{}{}", &word[..word.len() - token.len()], stars(token)),
        None => word.clone(),
    };
    args.iter().zip(before).map(mask).collect()
}

/// The value of the variable `name` for a screen.
pub fn masked_value(name: &str, value: &str) -> String {
    if is_token(name, value) { stars(value) } else { value.to_owned() }
}

/// Of an address with a login, the host stays.
fn stars(token: &str) -> String {
    match token.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?.1))) {
        Some((scheme, rest)) if !token_detection::is_token("", rest) => format!("{scheme}://***@{rest}"),
        _ => "***".into(),
    }
}
