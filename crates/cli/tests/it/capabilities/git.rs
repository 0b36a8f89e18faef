//! The grant of `cwd://.git`, with the real git.

use crate::support::shell_server::{self, WORKSPACE, expect};
use crate::support::site::{Ran, Site};

pub const GIT: [&str; 4] = ["--fs-read", "cwd://.git", "--fs-write", "cwd://.git"];
const FIXED_DATES: &str = "export GIT_AUTHOR_DATE='1700000000 +0000' GIT_COMMITTER_DATE='1700000000 +0000'";

fn on_host(site: &Site, line: &str) -> String {
    Ran::of(site.command("sh").args(["-ec", &format!("{FIXED_DATES}; {line}")])).ok().stdout.trim_end().into()
}

fn repository() -> Site {
    let site = Site::new();
    site.write("../user/.gitconfig", "[user]\nname = Tester\nemail = tester@example.test");
    on_host(&site, "git init -qb main; echo one > a; git add a; git commit -qm First");
    site
}

fn with_shell(flags: &[&str]) -> Site {
    let site = repository();
    site.write("../server/shell.mjs", shell_server::source("mjs"));
    Ran::of(shell_server::add(&site, "../server/shell.mjs").args(WORKSPACE).args(flags)).ok();
    site
}

#[test]
fn everyday_commands_give_what_they_give_outside() {
    let commands = [
        "echo two >> a; git status --short; git diff",
        "git commit -qam Second; git log --format='%H %s'",
        "git switch -qc side; echo new > b; git add b; git commit -qm Third; git switch -q main; ls",
        "echo three >> a; git stash -q; git status --short; git stash pop -q; git commit -qam Fourth",
        "git merge -q --no-edit side; git log --format='%H %s'",
        "git reset -q --hard HEAD~; git rebase -q side; git log --format='%H %s'",
        "git cherry-pick --allow-empty --keep-redundant-commits side > /dev/null; git revert --no-edit side > /dev/null; ls",
        "git tag -am Release v1; git branch -qD side; git branch -m main trunk; git for-each-ref",
    ];
    let (inside, outside) = (with_shell(&GIT), repository());
    let rows = commands.map(|line| (format!("set -e; {FIXED_DATES}; {line}"), on_host(&outside, line)));
    expect(&inside, &rows.each_ref().map(|(line, printed)| (&**line, Some(&**printed))));
    on_host(&inside, "git fsck --strict");
}

#[test]
fn a_linked_worktree_commits_and_its_neighbour_stays_closed() {
    let site = with_shell(&GIT);
    on_host(&site, "git worktree add -q ../linked");
    let call =
        |line: &str| site.capsule(&["call", "sh", &format!("command={line}"), "--workspace", "../linked"]);
    call("echo two > a && git commit -qam Second").ok();
    assert_eq!(on_host(&site, "git log -1 --format=%s linked"), "Second");
    assert!(!call(&format!("cat '{}'", site.text("a"))).success);
    assert!(!call("echo 'gitdir: elsewhere' > .git").success);
}

#[test]
fn a_git_grant_cannot_plant_a_program_or_read_a_token() {
    let site = with_shell(&GIT);
    on_host(
        &site,
        "git remote add origin https://user:canary@example.test/a.git; git config http.extraHeader canary",
    );
    let config = site.read(".git/config");
    expect(
        &site,
        &[
            ("git remote get-url origin", Some("https://example.test/a.git")),
            ("grep -rs canary .git", None),
            ("echo x > .git/hooks/pre-commit", None),
            ("git config core.fsmonitor ./run", None),
            ("git config alias.x '!run'", None),
            ("echo '[core]' >> .git/config", None),
            ("echo /elsewhere > .git/objects/info/alternates", None),
            ("echo ../elsewhere > .git/commondir", None),
            ("mkdir .git/rebase-merge; echo 'exec run' > t; mv t .git/rebase-merge/git-rebase-todo", None),
            ("mv .git moved", None),
        ],
    );
    assert_eq!(site.read(".git/config"), config);
    expect(&site, &[("git config branch.main.remote origin", Some(""))]);
    assert_eq!(
        on_host(&site, "git config branch.main.remote; git config http.extraHeader"),
        "origin\ncanary"
    );
}

#[test]
fn history_cannot_be_lost() {
    for flags in [&[][..], &GIT] {
        let site = with_shell(flags);
        let (first, listing) =
            (on_host(&site, "git rev-parse HEAD"), "find .git/objects -type f | sort | xargs cat | cksum");
        let objects = on_host(&site, listing);
        let attack =
            "for f in $(find .git/objects -type f); do chmod u+w $f; true > $f; echo x > t; mv t $f; done
            true > .git/logs/HEAD; git reflog expire --all --expire=now; git update-ref -d refs/heads/main
            git prune; git gc --prune=now; rm -rf .git; true";
        site.capsule(&["call", "sh", &format!("command={attack}")]).ok();
        assert_eq!(on_host(&site, listing), objects);
        assert!(site.read(".git/logs/HEAD").contains(&first));
        assert_eq!(on_host(&site, &format!("git show {first}:a")), "one");
    }
}

#[test]
fn without_the_grant_the_index_is_not_touched_and_the_operator_is_told_the_command() {
    let site = repository();
    site.write("../server/shell.mjs", shell_server::source("mjs").replace("name: 'sh'", "name: 'git_sh'"));
    Ran::of(shell_server::add(&site, "../server/shell.mjs").args(WORKSPACE)).ok();
    let command = "capsule grant shell --fs-read cwd://.git --fs-write cwd://.git";
    site.capsule(&["call", "git_sh", "command=echo two > b; git add b"]).fails(&[command]);
    assert_eq!(on_host(&site, "git status --short"), "?? b");
    for screen in ["list", "doctor"] {
        let ran = site.capsule(&[screen]);
        assert!(format!("{}{}", ran.stdout, ran.stderr).contains(command), "{ran:?}");
    }
    site.capsule(&command.split(' ').skip(1).collect::<Vec<_>>()).ok();
    site.capsule(&["call", "git_sh", "command=git add b"]).ok();
    assert!(!format!("{:?}", site.capsule(&["list"])).contains(command));
}

/// A repository in which `main` and `other` differ in protected files as well as in ordinary ones.
fn with_protected_files() -> Site {
    let site = with_shell(&GIT);
    on_host(
        &site,
        "mkdir -p .vscode gone; echo one | tee .env .vscode/settings.json AGENTS.md gone/file z; ln -s a link; git add .; git commit -qm Base
        git switch -qc other; echo two | tee a AGENTS.md z 0-new; git rm -qr gone link; git add .; git commit -qm Other
        git switch -qc harmless main; echo three > a; git commit -qam Harmless; git switch -q main
        find . -path ./.git -prune -o -exec touch -hd 2020-01-01 {} +; git update-index -q --refresh",
    );
    site
}

#[test]
fn tracked_files_that_are_protected_do_not_get_in_the_way() {
    let site = with_protected_files();
    let line = "echo more >> z; git status --short 2>/dev/null; git diff --stat | wc -l; git stash -q; git merge -q harmless; git stash pop -q; git commit -qam More; cat a";
    expect(&site, &[(&format!("set -e; exec 2>/dev/null; {line}"), Some(" M z\n2\nthree"))]);
    assert_eq!(on_host(&site, "git status --short; git show --format= --name-only"), "z");
    let reads = site.audit(&["--area", "fs"]).into_iter().filter(|record| record["operation"] == "read-file");
    assert!(reads.into_iter().all(|record| !record["target"].as_str().unwrap().ends_with("gone/file")));
}

#[test]
fn a_command_that_would_change_a_protected_file_changes_nothing() {
    let state = "git status --short --branch; git rev-parse HEAD; find . -path ./.git -prune -o -printf '%p %y %m %l\\n' | sort; cat a z gone/file AGENTS.md";
    for command in
        ["switch other", "checkout other -- .", "merge other", "reset --hard other", "cherry-pick other"]
    {
        let site = with_protected_files();
        let before = on_host(&site, state);
        site.capsule(&["call", "sh", &format!("command=git {command}")]).fails(&["AGENTS.md"]);
        assert_eq!(on_host(&site, state), before, "{command}");
        site.capsule(&["grant", "shell", "--fs-write", "cwd://AGENTS.md"]).ok();
        site.capsule(&["call", "sh", &format!("command=git {command}")]).ok();
        assert_eq!(on_host(&site, "cat a AGENTS.md"), "two\ntwo");
    }
}

#[test]
fn a_submodule_works_from_inside_and_from_above_for_servers_and_for_commands() {
    let site = with_shell(&GIT);
    on_host(
        &site,
        "git init -qb main ../library; git -C ../library commit -q --allow-empty -m Library
        git -c protocol.file.allow=always submodule -q add ../library lib; git commit -qm Submodule",
    );
    site.install("[capabilities]\nfs_read = ['cwd://', 'cwd://.git']\nfs_write = ['cwd://', 'cwd://.git']\nhost_process = ['sh']");
    let commit = |name: &str| format!("echo > {name} && git add {name} && git commit -qm {name}");
    site.capsule(&["call", "sh", &format!("command={}", commit("server")), "--workspace", "lib"]).ok();
    assert_eq!(
        site.probe_with(&["--workspace", "lib"], &[&["spawn", "sh", "-c", &commit("command")]]).json()[0],
        "0 "
    );
    expect(
        &site,
        &[(
            &format!("(cd lib && {}); git status --short; git commit -qam Moved", commit("above")),
            Some(" M lib"),
        )],
    );
    assert_eq!(
        on_host(&site, "git status --short; git -C lib log --format=%s"),
        "above\ncommand\nserver\nLibrary"
    );
}

/// The git in a cell must be 2.45 or later.
fn create_reftable_repository(object_format: &str) -> Site {
    let context = Site::new();
    context.write("../user/.gitconfig", "[user]\nname = Tester\nemail = tester@example.test");
    on_host(&context, &format!("git init -qb main --ref-format=reftable --object-format={object_format}"));
    on_host(&context, "echo one > a; git add a; git commit -qm First");
    context.write("../server/shell.mjs", shell_server::source("mjs"));
    Ran::of(shell_server::add(&context, "../server/shell.mjs").args(WORKSPACE).args(GIT)).ok();
    context
}

#[test]
fn a_reftables_reflog_shows_no_login() {
    // With 400 commits the table has several log blocks and a log index.
    for (object_format, commit_count) in [("sha1", 1), ("sha256", 400)] {
        let context = create_reftable_repository(object_format);
        let commit =
            "GIT_REFLOG_ACTION=\"pull http://user:canary@example.test/$n\" git commit -qm Next --allow-empty";
        on_host(&context, &format!("for n in $(seq {commit_count}); do {commit}; done; git pack-refs"));
        let object_ids = on_host(&context, "git reflog --format=%H HEAD main | cksum");
        expect(
            &context,
            &[
                ("git reflog --format=%H HEAD main | cksum", Some(&object_ids)),
                ("git reflog --all | grep canary", None),
                ("git reflog --format=%gs | tail -n 1", Some("commit (initial): First")),
                ("cat <> \"$(ls .git/reftable/*.ref)\"", None),
                ("ln .git/reftable/*.ref .git/ORIG_HEAD || mv .git/reftable/*.ref .git/ORIG_HEAD", None),
                ("git commit -qm Inside --allow-empty", Some("")),
            ],
        );
        assert_eq!(on_host(&context, "git reflog | wc -l"), (commit_count + 2).to_string());
    }
}

#[test]
fn a_reftables_head_reflog_only_grows() {
    let context = create_reftable_repository("sha1");
    let everyday_commands = "set -e; for n in 1 2 3 4 5 6; do echo $n > a; git commit -qam $n; done
        git switch -qc side; echo new > a; git stash -q; git stash pop -q; git commit -qam Side
        git switch -q main; git merge -q side; git branch -qD side; git branch -m trunk; git tag v1; git log -1 --format=%s";
    expect(&context, &[(everyday_commands, Some("Side"))]);
    let (reflog, table_count) =
        (on_host(&context, "git reflog"), context.read(".git/reftable/tables.list").lines().count());
    assert!(reflog.lines().count() > 10 && table_count < 6, "{table_count} tables: {reflog}");
    expect(
        &context,
        &[
            ("git reflog expire --expire=now HEAD", None),
            ("git reflog delete HEAD@{1}", None),
            ("cd .git/reftable; true > tables.list", None),
            ("cd .git/reftable; tail -n +2 tables.list > new && mv new tables.list", None),
            ("cd .git/reftable; rm \"$(head -n 1 tables.list)\"", None),
            ("cd .git/reftable; true > \"$(head -n 1 tables.list)\"", None),
            ("cd .git/reftable; echo x > other && mv other \"$(head -n 1 tables.list)\"", None),
            (
                "cd .git/reftable; cat $(tail -n 1 tables.list) > own; (cat tables.list; echo own) > list; mv list tables.list",
                None,
            ),
            ("mv .git/reftable .git/rebase-merge", None),
        ],
    );
    assert_eq!(on_host(&context, "git reflog"), reflog);
    on_host(&context, "git fsck --strict");
}

#[test]
fn a_masked_reflog_message_is_never_written_back() {
    let context = create_reftable_repository("sha1");
    on_host(
        &context,
        "GIT_REFLOG_ACTION='pull http://user:canary@example.test/' git commit -qm Next --allow-empty",
    );
    let count_logins = || on_host(&context, "git reflog --all | grep -c user:canary@");
    assert_eq!(count_logins(), "2");
    expect(
        &context,
        &[
            ("set -e; for n in $(seq 20); do git commit -qm $n --allow-empty 2>&1; done", Some("")),
            (
                "git switch -qc side && git branch -m other && git switch -q main && git branch -qD other",
                Some(""),
            ),
            ("git pack-refs", None),
            ("git branch -m trunk", None),
            ("git reflog expire --expire=never main", None),
            ("git log -1 --format=%s main", Some("20")),
        ],
    );
    assert_eq!(count_logins(), "2");
    assert!(context.read(".git/reftable/tables.list").lines().count() < 10);
    on_host(&context, "git pack-refs && git fsck --strict");
}

#[test]
fn a_git_write_grant_gives_the_users_identity() {
    let context = create_reftable_repository("sha1");
    expect(&context, &[("git config user.email", Some("tester@example.test"))]);
    context.capsule(&["revoke", "shell", "--fs-write", "cwd://.git"]).ok();
    expect(&context, &[("git config user.email", None)]);
}
