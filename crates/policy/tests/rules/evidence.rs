//! What a file's name, start or neighbours say of it.

use capsule_policy::protected::content::{Finding, MAX_SCANNED_BYTES, has_new_credential, scan_content};
use capsule_policy::protected::{Class, EntryKind, Facts, class_beneath, git, is_temporary_name};

/// Stands for `RANDOM` in the tables below, so that this file contains no token itself.
const RANDOM_TEXT: &str = "q7Vd2LmX9pR4cZ8bN1wK5yH3gJ6fA0sE2uT7iO4e";

fn scan(name: &str, content: &str) -> Option<Finding> {
    scan_content(
        name,
        content.replace("RANDOM", RANDOM_TEXT).replace("SHORT", &["hunter", "2"].concat()).as_bytes(),
    )
}

#[test]
fn a_private_key_is_found_anywhere_and_its_header_alone_is_not() {
    for (content, is_key) in [
        ("\u{feff}\n-----BEGIN EC PRIVATE KEY-----", true),
        ("Bag Attributes\n-----BEGIN PRIVATE KEY-----\r\nRANDOM", true),
        (r#"{ "private_key": "-----BEGIN PRIVATE KEY-----\nRANDOM\n" }"#, true),
        ("x\n-----BEGIN PGP PRIVATE KEY BLOCK-----\nComment: a\n\nRANDOM", true),
        ("\0-----BEGIN RSA PRIVATE KEY-----\nRANDOM", true),
        ("PuTTY-User-Key-File-3: ssh-rsa\nPrivate-Lines: 1\nRANDOM", true),
        ("# created\nAGE-SECRET-KEY-1RANDOM", true),
        ("x -----BEGIN SM2 PRIVATE KEY-----\nRANDOM", true),
        (&format!("x -----BEGIN PRIVATE KEY{}RANDOM", "-".repeat(189)), true),
        (&format!("x -----BEGIN PRIVATE KEY{}RANDOM", "-".repeat(190)), false),
        (&format!("x -----BEGIN PRIVATE KEY-----{}", "a1+/".repeat(10)), true),
        ("-----BEGIN CERTIFICATE-----\nRANDOM", false),
        ("-----BEGIN PUBLIC KEY-----\nRANDOM", false),
        (
            "const HEADER = '-----BEGIN PRIVATE KEY-----'; throw_an_error(AnIdentifierThatIsAsLongAsALineOfAKeyWouldBe)",
            false,
        ),
        ("prefix = 'AGE-SECRET-KEY-1'", false),
        ("Keep your PRIVATE KEY safe.", false),
    ] {
        assert_eq!(scan("file", content) == Some(Finding::PrivateKey), is_key, "{content}");
    }
}

#[test]
fn tokens_and_passwords_are_told_from_placeholders_and_code() {
    for (name, content, is_secret) in [
        ("notes", "ghp_RANDOM", true),
        ("notes", "a glpat-RANDOM_- b", true),
        ("notes", &format!("AKIA{}", RANDOM_TEXT[..16].to_uppercase()), true),
        ("notes", "https://user:SHORT@registry.test/simple", true),
        ("app.properties", "storePassword=SHORT\r\n", true),
        ("APP.YML", "  DB_PASSWORD: SHORT # live", true),
        ("app.json", r#"{"password": "SHORT"}"#, true),
        ("app.json", r#"{"auth": "RANDOM"}"#, true),
        ("settings.xml", "<password>SHORT</password>", true),
        ("wp-config.php", "<?php define('DB_PASSWORD', 'SHORT');", true),
        ("app.php", "'secret' => 'RANDOM',", true),
        ("app.py", "config['api_key'] = 'RANDOM'", true),
        ("app.go", "password := \"RANDOM\"", true),
        ("env.sh", "export DB_PASSWORD=RANDOM # live", true),
        ("notes", "'https://user:SHORT@registry.test' me@localhost", true),
        ("Dockerfile", "ENV API_KEY=RANDOM", true),
        ("app.ts", r#"const apiKey: string = "RANDOM";"#, true),
        ("app.rs", r#"const API_KEY: &'static str = "RANDOM";"#, true),
        ("app.ts", r#"const token = await load = "RANDOM";"#, false),
        ("app.py", r#"for token in other = "RANDOM""#, false),
        ("notebook.ipynb", r#""api_key = \"RANDOM\"\n""#, true),
        ("local_settings.py", "SECRET_KEY = 'django-insecure-a1#k2@v!x8(m3&p0^w7*r5)t9'", true),
        ("config.yaml.bak", "password: SHORT", true),
        ("app.json", r#"{"password": "!q(SHORT"}"#, true),
        ("app.json", r#"{"password": "qZrLmXvTbKcW"}"#, true),
        ("app.py", "token = 'qZrLmXvTbKcWpYhN'", true),
        ("notes", "Authorization: Bearer a.RANDOM", true),
        ("notes", "sk-abcT3BlbkFJRANDOM", true),
        ("key.txt", r#"{"d": "RANDOM", "kty": "EC"}"#, true),
        ("app.yml", "client_secret: >-\n  RANDOM", true),
        ("app.yml", "client_secret: |\n  RANDOM", true),
        ("app.yml", "- name: DB_PASSWORD\n  value: SHORT", true),
        ("app.json", r#"{"name": "DB_PASSWORD", "value": "SHORT"}"#, true),
        ("app.config", r#"<add key="ApiKey" value="RANDOM" />"#, true),
        ("app.yml", "password: summer-2024", true),
        ("app.yml", "password: abc123", true),
        ("app.yml", "token: 0xRANDOM0", true),
        ("app.yml", "token: 1xRANDOM", true),
        ("app.py", "token = 'aaaa1aaaaaaaaaa1'", true),
        ("notes", &format!("ghp_{}", &"ab3defghij".repeat(4)[..36]), true),
        ("notes", "github_pat_RANDOM_RANDOM", true),
        ("notes", &format!("{} ghp_RANDOM \0", " ".repeat(8000)), true),
        ("app.py", "token = 'aaaaaaaaaaaaaa1a'", false),
        ("app.py", "token = 'aaa-1-aaa-1-aaa-1'", false),
        ("app.py", "token = 'getTheUsersNewSessionForNow'", false),
        ("app.py", "token = 'getHTTPSProxyURL'", false),
        ("app.py", "call(token=RANDOM)", false),
        ("app.py", "TOKEN = RANDOM", false),
        ("app.py", "token\nvalue = 'RANDOM'", false),
        ("app.py", "token: | RANDOM", false),
        ("app.php", "define('A', 1);\ncall('token', 'RANDOM')", false),
        ("notes", "npm_aaaa_RANDOM", false),
        ("notes", "Authorization: Bearer SHORT", false),
        ("app.json", r#"{"d": "RANDOM"}"#, false),
        ("app.json", r#"{"kty": "EC", "d": "SHORT"}"#, false),
        ("app.yml", "password: ab123", false),
        ("app.yml", "password: s3cr3t", false),
        ("app.yml", "password: my-s3cr3t", true),
        ("app.yml", "password: *SHORT", false),
        ("app.yml", "password: ENC(SHORT)", false),
        ("app.yml", "url: postgres://app:SHORT@db:5432/app", false),
        ("app.yml", "url: postgres://app:SHORT@127.0.0.1/app", false),
        ("app.yml", "existingSecret: RANDOM", false),
        ("app.yml", "token: 0xRANDOM", false),
        ("App.config", r#"<a publicKeyToken="30ad4fe6b2a6aeed" />"#, false),
        ("package.json", r#"{"@acme/password": "beta-2"}"#, false),
        ("package.json", r#"{"generate-password": "1.0.0-beta.2"}"#, false),
        ("notes", "ghp_short", false),
        ("notes", "GHP_RANDOM", false),
        ("notes", "xghp_RANDOM", false),
        ("notes", &format!("ghp_{}", "ab".repeat(18)), false),
        ("notes", "ghp_exampleRANDOM", false),
        ("notes", "npm_config_a_long_name_of_a_variable_with_1_digit_in_it", false),
        ("notes", "ASIARANDOM", false),
        ("notes", &format!("AKIA{}", &RANDOM_TEXT[..16]), false),
        ("notes", "postgres://user:SHORT@localhost/app https://host.test:8080/a@b", false),
        ("app.db", "\0ghp_RANDOM", false),
        ("app.py", "password = 'SHORT'", false),
        ("app.py", "token = RANDOM", false),
        ("app.py", "if token == 'RANDOM':", false),
        ("app.py", "call_a_function('token', 'RANDOM')", false),
        ("app.py", "token = 'a_long_identifier_with_sha256'", false),
        ("app.html", "<b password>RANDOM</b>", false),
        ("app.yml", "password: postgres", false),
        ("app.yml", "password: 12345678", false),
        ("app.yml", "password: $SHORT", false),
        ("app.yml", "password: '{{SHORT}}'", false),
        ("app.yml", "password: at least 8 letters", false),
        ("app.yml", "password:\n  SHORT", false),
        ("app.yml", "password: changeme1", false),
        ("app.yml", "token: vault://RANDOM", false),
        ("app.yml", "token: SHORT", false),
        ("package.json", r#"{"jsonwebtoken": "9.0.2-beta.1"}"#, false),
    ] {
        assert_eq!(scan(name, content), is_secret.then_some(Finding::Secret), "{name}: {content}");
    }
    let utf16 =
        format!("\u{feff}ghp_{RANDOM_TEXT}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    assert_eq!(scan_content("notes", &utf16), Some(Finding::Secret));
    assert_eq!(scan("notes", "ghp_RANDOM -----BEGIN PRIVATE KEY-----RANDOM"), Some(Finding::PrivateKey));
}

#[test]
fn only_a_credential_that_the_baseline_lacks_is_new() {
    let baseline = format!("a ghp_{RANDOM_TEXT}\n");
    let is_new = |content: String| has_new_credential("a.js", content.as_bytes(), baseline.as_bytes());
    assert!(!is_new(format!("edited ghp_{RANDOM_TEXT}\r\n")));
    assert!(is_new(format!("{baseline} ghp_{RANDOM_TEXT}0")));
}

#[test]
fn the_size_limit_is_that_of_the_manual() {
    assert_eq!(MAX_SCANNED_BYTES, 256 * 1024);
}

#[test]
fn a_secret_protects_an_untracked_file_or_configuration() {
    for (path, is_tracked, is_protected) in [
        ("src/client.ts", false, true),
        ("src/client.ts", true, false),
        ("config/app.yml", true, true),
        ("site/settings.py", true, true),
        ("src/settings.ts", true, false),
        ("prod.env", true, true),
        ("tests/app.yml", true, false),
        ("tests/app.yml", false, true),
        ("node_modules/a/app.yml", false, false),
    ] {
        let (root, facts) = (
            std::path::Path::new("/examples/project"),
            Facts { entry: EntryKind::Secret { is_tracked }, ..Facts::default() },
        );
        assert_eq!(
            class_beneath(root, &root.join(path), facts) == Some(Class::Credentials),
            is_protected,
            "{path}"
        );
    }
}

#[test]
fn a_temporary_name_is_not_that_of_a_setting() {
    for name in [".tmpAb3", ".notes.swp", ".notes.abcdef", ".notes.md.abcdefgh", ".notes.abcdefg1"] {
        assert!(is_temporary_name(name.as_ref()), "{name}");
    }
    for name in ["notes.abcdef", ".env", ".env.local", ".env.production", ".vimrc.before", ".profile.backup"]
    {
        assert!(!is_temporary_name(name.as_ref()), "{name}");
    }
}

#[test]
fn a_repository_takes_a_head_with_refs_or_a_common_folder() {
    for (name, neighbour, completes) in [
        ("HEAD", "refs", true),
        ("HEAD", "commondir", true),
        ("refs", "HEAD", true),
        ("commondir", "HEAD", true),
        ("HEAD", "notes", false),
        ("refs", "notes", false),
        ("notes", "HEAD", false),
    ] {
        assert_eq!(
            git::completes_repository(name.as_ref(), |other| other == neighbour),
            completes,
            "{name}, {neighbour}"
        );
    }
}
