//! The protected names. Each list is in lower case, and a `*` stands for any text.

use std::ffi::OsStr;
use std::sync::LazyLock;

use super::content::{SAMPLE_DIRECTORIES, is_configuration, strip_backup_ending};
use super::folding::{fold, is_short_name, may_be};
use super::{Class, EntryKind, Facts, FoldedPath, Match};

/// A hidden name is protected unless it is in one of the next two lists. These are read and written.
const HIDDEN_WRITABLE: &str = "
    .gitignore .gitkeep .keep .dockerignore .eslintignore .prettierignore .nojekyll .ds_store .well-known
    .env.example .env.sample .env.template
    .cache .pytest_cache .mypy_cache .ruff_cache .hypothesis .benchmarks .coverage .coverage.* .nyc_output
    .eslintcache .stylelintcache .parcel-cache .sass-cache .turbo .vite .vite-temp .vitest .tsbuildinfo
    .phpunit.cache .phpunit.result.cache";

/// These are only read, since the user's own tools obey them.
const HIDDEN_READABLE: &str = "
    .*ignore .gitattributes .gitmodules .git-blame-ignore-revs .mailmap .editorconfig
    .github .gitlab .gitlab-ci.yml .forgejo .circleci .buildkite .travis.yml .changeset .codecov.yml
    .readthedocs.y*ml .goreleaser.y*ml .releaserc* .pre-commit-*.yaml .husky .githooks .cursorrules
    .eslintrc* .prettierrc* .stylelintrc* .oxlintrc* .markdownlint* .commitlintrc* .lintstagedrc* .yamllint*
    .flake8 .pylintrc .isort.cfg .ruff.toml .coveragerc .rubocop*.yml .rspec .golangci.* .shellcheckrc
    .clang-format .clang-tidy .rustfmt.toml .clippy.toml .swiftlint.yml .scalafmt.conf .formatter.exs
    .babelrc* .swcrc .browserslistrc .postcssrc* .mocharc* .nycrc* .c8rc* .storybook .vitepress
    .nvmrc .node-version .python-version .ruby-version .tool-versions .venv .tox .nox";

/// Folders of installed packages. What is in them is public, so only [`CREDENTIALS`] are not read there.
const PACKAGE_FOLDERS: &str = "node_modules site-packages dist-packages";

/// The caches that test runners keep inside `node_modules`.
const PACKAGE_CACHES: &str = ".cache .vite .vite-temp .vitest";

/// Hidden places that are known to hold credentials. A grant of the folder above one leaves it out.
const CREDENTIALS: &str = "
    .env* .dev.vars* .secret* .ssh .aws .azure .gnupg .kube .docker .password-store .pki .netrc .npmrc .pypirc
    .pgpass .my.cnf .git-credentials .vault-token .terraformrc .terraform.d .mcp.json* .claude.json*
    .claude/.credentials.json .codex/auth.json .gemini/oauth_creds.json .cargo/credentials*
    .gem/credentials .m2/settings.xml .config/gcloud .config/gh .config/op .config/rclone
    .config/git/credentials .config/google-chrome .config/chromium .mozilla .cache/huggingface
    .local/share/keyrings .bash_history .zsh_history";

/// Files with plain names that hold credentials, and their backups.
const CREDENTIAL_FILES: &str = "
    *.key *.pem *.p8 *.p12 *.pfx *.jks *.keystore *.ppk *.kdbx *.keytab *.ovpn id_rsa* id_dsa* id_ecdsa* id_ed25519*
    *.env *.env.local *.env.production *.tfstate *.tfstate.* *.tfvars *.tfvars.json *.tfplan
    *service-account*.json *service_account*.json *serviceaccount*.json *adminsdk*.json client_secret*.json
    credentials *credentials.json credentials.y*ml credentials.toml token.json local.settings.json
    secrets.json secrets.y*ml secrets.toml kubeconfig kubeconfig.y*ml *.kubeconfig
    mcp.json mcp_config.json *mcp_settings.json claude_desktop_config.json opencode.json* cordis.patch.yml
    tfplan *.env.json *accesskeys.csv *credentials.csv rootkey.csv credentials*(*).json secrets.*.y*ml secrets.*.json
    *password.txt *_token.txt *-token.txt token.txt *_secret.txt *api_key.txt *api-key.txt *apikey.txt #.env*#";

/// The exceptions to [`CREDENTIAL_FILES`].
const PUBLIC_FILES: &str = "
    *.pub *pub.pem *public*.pem ca.pem cacert.pem cert.pem *-cert.pem *chain.pem *bundle.pem roots.pem
    *example.env *sample.env *template.env *example.tfvars";

/// What the host runs or an agent obeys.
const RUNS_CODE: &str = "
    node_modules site-packages dist-packages pyvenv.cfg conda-meta
    agents.md agents.override.md agent.md claude.md claude.local.md gemini.md qwen.md warp.md
    mise.toml mise.*.toml lefthook.y*ml lefthook-local.y*ml *.code-workspace
    lefthook.toml lefthook.json* lefthook-local.toml lefthook-local.json* capsules.toml rust-toolchain rust-toolchain.toml
    eslint.config.* oxlint.config.* prettier.config.* stylelint.config.* lint-staged.config.* commitlint.config.*
    .github/workflows .cargo/config* .cargo/bin .local/bin .config/git .config/claude .config/opencode
    .config/nvim .config/code .config/zed .config/fish .config/mise .config/autostart .config/systemd
    .config/environment.d mise/config*.toml mise/conf.d";

/// One list of rules, each of which is one or more names.
struct Rules(Vec<Vec<Glob>>);

/// A name, as the pieces between its stars.
struct Glob(Vec<&'static str>);

macro_rules! rules {
    ($list:ident) => {{
        static RULES: LazyLock<Rules> = LazyLock::new(|| Rules::parse($list));
        &*RULES
    }};
}

impl Rules {
    fn parse(list: &'static str) -> Self {
        let rule = |rule: &'static str| rule.split('/').map(|name| Glob(name.split('*').collect())).collect();
        Self(list.split_whitespace().map(rule).collect())
    }

    /// Whether `name` itself is listed. An exception is never granted to a short name.
    fn has(&self, name: &str) -> bool {
        self.0.iter().any(|rule| rule[0].matches(name))
    }

    /// The length of each rule that `names` start with, or are the start of.
    fn lengths<'a>(&'a self, names: &'a [impl AsRef<str>]) -> impl Iterator<Item = usize> + 'a {
        let may_be_short = names.iter().any(|name| name.as_ref().contains('~'));
        let fits = move |rule: &&Vec<Glob>| {
            let fits = |(name, glob): (&str, &Glob)| {
                glob.matches(name) || (may_be_short && glob.has_short_name(name))
            };
            names.iter().map(AsRef::as_ref).zip(*rule).all(fits)
        };
        self.0.iter().filter(fits).map(Vec::len)
    }
}

impl Glob {
    fn matches(&self, name: &str) -> bool {
        let [first, middle @ .., last] = &self.0[..] else { return name == self.0[0] };
        let rest = name.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
        middle.iter().fold(rest, |rest, piece| Some(rest?.split_once(piece)?.1)).is_some()
    }

    fn has_short_name(&self, name: &str) -> bool {
        !self.0[0].is_empty() && name.contains('~') && is_short_name(name, self.0[0], self.0.len() > 1)
    }
}

/// The rules that apply to `path`, and those that start in it and end beneath it. Of its first
/// `root_depth` names, which lead to a grant, only the last can make a folder of packages.
pub(crate) fn matches(path: &FoldedPath<'_>, root_depth: usize, facts: &Facts<'_>) -> Vec<Match> {
    let (mut found, mut in_packages) = (Vec::new(), false);
    for (index, name) in path.names.iter().enumerate() {
        let (rest, depth) = (&path.names[index..], index + 1);
        let mut add = |class, length| found.push(Match { class, depth: index + length });
        let is_cache =
            name == "node_modules" && rest.get(1).is_some_and(|next| rules!(PACKAGE_CACHES).has(next));
        rules!(RUNS_CODE).lengths(rest).filter(|_| !is_cache).for_each(|length| add(Class::RunsCode, length));
        if name.starts_with('.') || name.contains('~') {
            let is_writable = rules!(HIDDEN_WRITABLE).has(name);
            let credentials = rules!(CREDENTIALS).lengths(rest);
            credentials
                .filter(|length| *length > 1 || !is_writable)
                .for_each(|length| add(Class::Credentials, length));
            if may_be(name, ".git") {
                add(Class::Git, 1);
            } else if is_writable || !is_hidden(name) || (is_temporary(name) && facts.is_own(path, depth)) {
                // It is as ordinary as a plain name.
            } else if in_packages || rules!(HIDDEN_READABLE).has(name) {
                add(Class::RunsCode, 1);
            } else {
                add(Class::Hidden, 1);
            }
        }
        in_packages |= depth >= root_depth && rules!(PACKAGE_FOLDERS).has(name);
    }
    let holds_credentials = match facts.entry {
        EntryKind::NotChecked | EntryKind::Folder => false,
        EntryKind::Absent | EntryKind::File => is_credential_file(path),
        EntryKind::PrivateKey | EntryKind::Secret { is_tracked: false } => true,
        EntryKind::Secret { is_tracked: true } => {
            is_credential_file(path) || is_live_configuration(path, root_depth)
        }
    };
    if holds_credentials && !in_packages {
        found.push(Match { class: Class::Credentials, depth: path.len() });
    }
    found
}

/// Whether `path` is configuration, and is not among tests, examples or documentation.
fn is_live_configuration(path: &FoldedPath<'_>, root_depth: usize) -> bool {
    let Some((name, directories)) = path.names.split_last() else { return false };
    is_configuration(name)
        && !directories.iter().skip(root_depth).any(|name| SAMPLE_DIRECTORIES.contains(&&**name))
}

/// FAT and NTFS give a hidden name a short one without its dot, such as `vscode~1`.
fn is_hidden(name: &str) -> bool {
    let is_short = |(stem, number): (&str, &str)| {
        (1..=6).contains(&stem.len()) && !stem.contains('.') && number.parse::<u8>().is_ok()
    };
    name.starts_with('.') || name.split_once('~').is_some_and(is_short)
}

/// Folding cuts a name at its first colon, so the name as it is written is tried too.
fn is_credential_file(path: &FoldedPath<'_>) -> bool {
    let is_listed = |name: &str| {
        let name = strip_backup_ending(name);
        rules!(CREDENTIAL_FILES).has(name) && !rules!(PUBLIC_FILES).has(name)
    };
    let written = path.path.file_name().unwrap_or_default().to_string_lossy();
    // Docker Compose mounts each file of such a directory as one secret.
    let is_secret_file =
        matches!(&path.names[..], [.., directory, name] if directory == "secrets" && name.ends_with(".txt"));
    is_secret_file
        || path.names.last().is_some_and(|name| is_listed(name))
        || (written.contains(':') && is_listed(&written.to_lowercase()))
}

/// Whether `name` is hidden as the temporary file of an atomic save is. A guest may create such a
/// file and use it, but one that it did not create may be the copy of a secret.
pub fn is_temporary_name(name: &OsStr) -> bool {
    is_temporary(&fold(name))
}

fn is_temporary(name: &str) -> bool {
    const MARKED: &str = ".tmp* .temp-* .*.temp .*.part .*.partial .*.swp .~* .#* .goutputstream-*";
    let Some(rest) = name.strip_prefix('.') else { return false };
    let is_random = |(stem, ending): (&str, &str)| {
        // Shells and editors read such files as `.vimrc.before`.
        !stem.ends_with("rc")
            && !stem.ends_with("profile")
            && ending.len() >= 6
            && (ending.len() == 6 || stem.contains('.') || ending.contains(|c: char| c.is_ascii_digit()))
    };
    rules!(MARKED).has(name) || rest.contains(".tmp") || rest.rsplit_once('.').is_some_and(is_random)
}
