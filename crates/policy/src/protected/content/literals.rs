//! Extracts the value that follows a marker, and distinguishes a secret from a placeholder, a reference or a name.

const PLACEHOLDER_WORDS: &str = "example sample dummy fake test change your xxxx passw secret token placeholder redacted replace insert invalid";

/// Other spellings of `secret` and `password`, in lower case. A longer value that contains one may be real.
const PLACEHOLDER_VALUES: [&str; 5] = ["s3cr3t", "s3cret", "p@ssw0rd", "c2vjcmv0", "cgfzc3dvcmq="];

pub(super) fn take_while(text: &[u8], predicate: impl Fn(u8) -> bool) -> &[u8] {
    &text[..text.iter().position(|byte| !predicate(*byte)).unwrap_or(text.len())]
}

fn skip_bytes<'a>(text: &'a [u8], skipped: &[u8]) -> &'a [u8] {
    &text[take_while(text, |byte| skipped.contains(&byte)).len()..]
}

/// The password in `user:password@host`, unless the host is this machine, a container or reserved for examples.
pub(super) fn find_url_password(text: &[u8]) -> Option<&[u8]> {
    let authority = take_while(text, |byte| byte.is_ascii_graphic() && !b"/\"'`<>".contains(&byte));
    let (login, host) = str::from_utf8(authority).ok()?.rsplit_once('@')?;
    let is_local = !host.contains('.')
        || ["127.", "example.com", "example.org"].iter().any(|name| host.starts_with(name));
    (!is_local).then_some(login.split_once(':')?.1.as_bytes())
}

/// The literal that is assigned to the name which ends in `key`. `before` and `after` are the text around `key`.
pub(super) fn find_assigned_value<'a>(
    before: &[u8],
    key: &[u8],
    after: &'a [u8],
    is_configuration: bool,
) -> Option<&'a [u8]> {
    const BLANKS: &[u8] = b" \t";
    let rest = match after {
        [b'"' | b'\'', b']', rest @ ..] | [b'"' | b'\'', rest @ ..] | rest => rest,
    };
    // Kubernetes and .NET pair a name with a `value`.
    let rest = match skip_bytes(rest, b" \t\r\n,\"").strip_prefix(b"value") {
        Some([b'"', rest @ ..] | rest) if is_configuration => rest,
        _ => rest,
    };
    let is_php_constant = || {
        let line = before[before.len().saturating_sub(80)..].rsplit(|byte| *byte == b'\n').next();
        line.unwrap_or_default().windows(7).any(|word| word == b"define(")
    };
    // TypeScript, Rust and Python put a type between the name and its value.
    let is_in_annotation = |byte: u8| byte.is_ascii_alphabetic() || b": &'".contains(&byte);
    let rest = match &rest[take_while(rest, is_in_annotation).len()..] {
        assignment @ [b'=', b' ', ..] if rest.starts_with(b": ") => assignment,
        _ => rest,
    };
    let value = match skip_bytes(rest, BLANKS) {
        [b'=', b'=', ..] => return None,
        [b'=', b'>', value @ ..] | [b':', b'=', value @ ..] | [b'=' | b':', value @ ..] => value,
        [b',', value @ ..] if is_php_constant() => value,
        [b'>', value @ ..] if is_configuration => value,
        _ => return None,
    };
    let is_shell_variable = after.starts_with(b"=") && !key.iter().any(u8::is_ascii_lowercase);
    let value = match skip_bytes(value, BLANKS) {
        [quote @ (b'"' | b'\''), quoted @ ..] => return Some(take_while(quoted, |byte| byte != *quote)),
        // Code in a JSON string, as in a notebook.
        [b'\\', b'"', quoted @ ..] => return Some(take_while(quoted, |byte| byte != b'\\')),
        // A YAML block scalar.
        [b'>' | b'|', block @ ..] if is_configuration => skip_bytes(block, b"-+").trim_ascii_start(),
        // A YAML tag, alias or anchor, or an expression.
        [b'!' | b'*' | b'&' | b'(', ..] => return None,
        value if is_configuration => value,
        value if is_shell_variable => take_while(value, |byte| byte.is_ascii_graphic()),
        _ => return None,
    };
    Some(take_while(value, |byte| !b"\r\n<;\",#".contains(&byte)).trim_ascii_end())
}

/// Whether `value` may be a password that a person chose.
pub(super) fn is_password(value: &[u8]) -> bool {
    let is_version = matches!(value, [b'0'..=b'9', b'.', b'0'..=b'9', ..]);
    is_literal(value, 6) && !is_version && (value.iter().any(u8::is_ascii_digit) || has_random_case(value))
}

/// Whether `value` may be generated text of at least `min_length` bytes.
pub(super) fn is_generated_secret(value: &[u8], min_length: usize) -> bool {
    const BLOCKCHAIN_ADDRESS_LENGTH: usize = 42;
    // Generated text alternates between letters and digits. A word with a number, such as `sha256`, does so once.
    let is_alternation = |[first, second]: &&[u8; 2]| {
        first.is_ascii_alphanumeric()
            && second.is_ascii_alphanumeric()
            && first.is_ascii_digit() != second.is_ascii_digit()
    };
    let is_address = value.starts_with(b"0x") && value.len() == BLOCKCHAIN_ADDRESS_LENGTH;
    is_literal(value, min_length)
        && !is_address
        && (value.array_windows().filter(is_alternation).count() >= 3 || has_random_case(value))
}

/// An identifier in camel case has fewer capitals than this requires, and an acronym has fewer changes of case.
fn has_random_case(value: &[u8]) -> bool {
    let capital_count = value.iter().filter(|byte| byte.is_ascii_uppercase()).count();
    let is_case_change =
        |[first, second]: &&[u8; 2]| first.is_ascii_lowercase() && second.is_ascii_uppercase();
    capital_count * 3 >= value.len() && value.array_windows().filter(is_case_change).count() >= 4
}

fn is_literal(value: &[u8], min_length: usize) -> bool {
    let is_reference = value.first().is_some_and(|byte| b"$@/.~^%".contains(byte))
        || value.iter().any(|byte| b"{}<>[]\\".contains(byte))
        || value.ends_with(b")")
        || value.windows(3).any(|window| window == b"://");
    value.len() >= min_length
        && value.iter().all(u8::is_ascii_graphic)
        && value.iter().filter(|byte| byte.is_ascii_alphabetic()).count() >= 3
        && !is_reference
        && !is_placeholder(value)
}

pub(super) fn is_placeholder(value: &[u8]) -> bool {
    let value = String::from_utf8_lossy(value).to_lowercase();
    PLACEHOLDER_VALUES.contains(&&*value) || PLACEHOLDER_WORDS.split(' ').any(|word| value.contains(word))
}
