//! The gate's rules that depend on what the broker has found on the disk.

use std::path::{Path, PathBuf};

use capsule_policy::gate::Access::{
    self, Delete, MakeFolder, Move, MoveTo, Read, Stat, Symlink, Touch, Write,
};
use capsule_policy::gate::{self, FileOperation};
use capsule_policy::protected::git::{GitFile, marks_repository};
use capsule_policy::protected::{Class, Discovered, EntryKind, Evidence, Facts, class_beneath};
use capsule_policy::{Denial, Reason, WorkspaceOrigin};

use crate::gate::{authority, roots};

/// Checks `path`, which is relative to the workspace, under read and write grants of each of `scopes`.
fn check(scopes: &str, facts: Facts<'_>, access: Access, path: &str) -> Result<Option<GitFile>, Denial> {
    let scopes = Vec::from_iter(scopes.split(' '));
    let authority = authority(&format!("fs_read = {scopes:?}\nfs_write = {scopes:?}"));
    let (roots, path) = (&roots("/project", WorkspaceOrigin::Implied), &Path::new("/project").join(path));
    gate::check_file(&authority, FileOperation { roots, path, access, facts })
}

/// Each row is the scopes, the access, the path and whether it is allowed.
#[track_caller]
fn assert_decisions(facts: Facts<'_>, rows: &[(&str, Access, &str, bool)]) {
    for &(scopes, access, path, is_allowed) in rows {
        let decision = check(scopes, facts, access, path);
        assert_eq!(decision.is_ok(), is_allowed, "{access:?} {path} under {scopes}: {decision:?}");
    }
}

fn discover(path: &str, class: Class, evidence: Evidence) -> [Discovered; 1] {
    [Discovered { path: Path::new("/project").join(path), class, evidence }]
}

fn with_discovered(discovered: &[Discovered]) -> Facts<'_> {
    Facts { discovered, ..Facts::default() }
}

fn with_entry(entry: EntryKind) -> Facts<'static> {
    Facts { entry, ..Facts::default() }
}

#[test]
fn only_the_modules_beside_a_python_script_are_protected() {
    assert_decisions(
        with_discovered(&discover("tools", Class::RunsCode, Evidence::PythonModules)),
        &[
            ("*", Write, "tools/argparse.py", false),
            ("*", Write, "tools/json/__init__.py", false),
            ("*", Write, "tools/__pycache__/a.pyc", false),
            ("*", Read, "tools/argparse.py", true),
            ("*", Write, "tools/deploy.sh", true),
            ("*", Write, "tools/data/a.py", true),
            ("*", Write, "tools/a/b/__init__.py", true),
        ],
    );
}

#[test]
fn a_grant_that_names_a_directory_of_code_lifts_the_code_inside_it() {
    let [environment] = discover("env", Class::RunsCode, Evidence::Folder("/project/env".into()));
    let [programs] = discover("env/bin", Class::RunsCode, Evidence::Programs);
    let [nested] = discover("env/bin/node", Class::RunsCode, Evidence::Programs);
    assert_decisions(
        with_discovered(&[environment, programs.clone()]),
        &[("*", Write, "env/bin/a", false), ("cwd://env", Write, "env/bin/a", true)],
    );
    assert_decisions(
        with_discovered(&[programs, nested]),
        &[("cwd://env/bin", Write, "env/bin/a", true), ("cwd://env/bin", Write, "env/bin/node", false)],
    );
    assert_decisions(
        Facts::default(),
        &[
            ("cwd://node_modules", Write, "node_modules/a/node_modules/b", true),
            ("cwd://a/node_modules/b", Write, "a/node_modules/b/CLAUDE.md", true),
            ("cwd://a", Write, "a/node_modules/b", false),
            ("cwd://.vscode", Write, ".vscode/node_modules/a", false),
        ],
    );
    // The workspace is not named by `cwd://`.
    let own = discover("", Class::RunsCode, Evidence::Folder("/project".into()));
    assert_decisions(with_discovered(&own), &[("*", Write, "CLAUDE.md", false), ("*", Write, "a", true)]);
}

#[test]
fn a_workspace_on_the_path_protects_what_is_directly_in_it() {
    assert_decisions(
        with_discovered(&discover("", Class::RunsCode, Evidence::Programs)),
        &[
            ("*", Write, "git", false),
            ("*", Read, "git", true),
            ("*", Write, "src/git", true),
            ("cwd://git", Write, "git", true),
            ("/project", Write, "git", true),
        ],
    );
    let above = [Discovered { path: "/".into(), class: Class::RunsCode, evidence: Evidence::Programs }];
    assert_decisions(with_discovered(&above), &[("*", Write, "git", true), ("/", Write, "/git", true)]);
}

#[test]
fn a_discovered_credential_is_protected_with_its_parents() {
    let target = discover("config/keys", Class::Credentials, Evidence::Symlink("/project/.env".into()));
    assert_decisions(
        with_discovered(&target),
        &[
            ("*", Read, "config/keys/a", false),
            ("*", Stat, "config/keys", true),
            ("*", Stat, "config/keys/a", false),
            ("* cwd://.git", Stat, "config/keys/a", true),
            ("* cwd://.git", Read, "config/keys/a", false),
            ("*", Move, "config", false),
            ("*", Touch, "config", true),
            ("*", Move, "other", true),
        ],
    );
    let find_class =
        |root: &str, path: &str| class_beneath(root.as_ref(), path.as_ref(), with_discovered(&target));
    assert_eq!(find_class("/project", "/project/config/keys/a"), Some(Class::Credentials));
    assert_eq!(find_class("/project", "/project/config/other"), None);
    assert_eq!(find_class("/project/config/keys", "/project/config/keys/a"), None);
    assert!(Class::Credentials.forbids_reading() && !Class::RunsCode.forbids_reading());
}

#[test]
fn content_and_kind_decide_for_a_credentials_name() {
    assert_decisions(with_entry(EntryKind::Folder), &[("*", Read, "credentials", true)]);
    assert_decisions(with_entry(EntryKind::Absent), &[("*", Write, "credentials", false)]);
    assert_decisions(
        with_entry(EntryKind::PrivateKey),
        &[
            ("*", Read, "notes", false),
            ("*", Read, "node_modules/a/notes", true),
            ("cwd://notes", Read, "notes", true),
        ],
    );
    assert_decisions(
        Facts::default(),
        &[
            ("*", Read, "secrets/db.txt", false),
            ("*", Read, "secrets/index.ts", true),
            ("*", Read, "notes/db.txt", true),
            ("*", Read, "a.b~1", true),
            ("*", Read, "10:30.txt", true),
            ("*", Write, "AGENTſ.md", false),
            ("*", Write, "AGENTS.md.", false),
            ("*", Write, "AGENTS.md::$DATA", false),
            ("*", Read, "ABCDEFG~1", true),
            ("*", Read, "AGENTS~1.MD", true),
            ("*", Write, "AGENTS~1.MD", false),
            ("*", Write, "AGENT~1.MD", false),
            ("*", Write, "CLAUD~1.MD", false),
            ("*", Write, "CLAU~1.MD", true),
            ("*", Write, "MISE~1.TOM", false),
            ("*", Write, "MISEAB~1.TOM", false),
            ("*", Write, "MISEABC~1.TOM", true),
            ("*", Write, "WARPAB~1.MD", true),
            ("*", Write, "AGENTS~A.MD", true),
            ("*", Write, "~1.MD", true),
            ("*", Write, ".cache/a", true),
            ("*", Write, ".cache/huggingface", false),
            ("*", Write, "a/.cache/CLAUDE.md", false),
            ("*", Write, "CLAUDE.md/.cache", false),
        ],
    );
}

#[test]
fn a_temporary_file_is_the_guests_only_if_it_made_it() {
    let own = [PathBuf::from("/project/.tmp1")];
    let rows = |is_own| [("*", Write, ".tmp1", is_own), ("*", Read, ".tmp1/a", is_own)];
    assert_decisions(Facts { own_temporaries: &own, ..Facts::default() }, &rows(true));
    assert_decisions(
        Facts { own_temporaries: &own, ..Facts::default() },
        &[("*", Read, ".tmp1/.tmp2", false)],
    );
    assert_decisions(Facts::default(), &rows(false));
    assert_decisions(
        with_entry(EntryKind::Absent),
        &[("*", Write, ".tmp1", true), ("*", Write, ".tmp1/a", false), ("*", Write, ".vscode", false)],
    );
}

#[test]
fn no_repository_is_completed_or_moved() {
    assert_decisions(
        Facts { completes_repository: true, ..Facts::default() },
        &[("*", Write, "a/HEAD", false), ("*", Delete, "a/HEAD", true)],
    );
    assert!(marks_repository("a/HEAD".as_ref()) && !marks_repository("a/b".as_ref()));
    assert_decisions(
        with_discovered(&discover("a/bare", Class::Git, Evidence::Folder("/project/a/bare".into()))),
        &[
            ("*", Read, "a/bare/config", false),
            ("*", Move, "a", false),
            ("*", Read, "a/other", true),
            ("*", Write, "a/other/b", true),
            ("cwd://a/bare", Read, "a/bare/config", true),
            ("cwd://a/bare", Write, "a/bare/hooks/pre-commit", false),
            ("cwd://a/bare/hooks", Write, "a/bare/hooks/pre-commit", true),
            ("cwd://a/bare/refs/tags", Move, "a/bare/refs/tags/a", true),
        ],
    );
}

#[test]
fn a_submodules_git_file_is_read_only_with_the_git_grant() {
    assert_decisions(
        Facts::default(),
        &[
            ("*", Stat, "sub/.git", true),
            ("*", Stat, "sub/.git/config", false),
            ("*", Read, "sub/.git", false),
            ("* cwd://.git", Read, "sub/.git", true),
            ("* cwd://.git", Write, "sub/.git", false),
            ("* cwd://.git", Read, "sub/.git/config", false),
            ("cwd://.git", Symlink, ".git/refs/heads/a", false),
        ],
    );
}

#[test]
fn each_file_of_a_git_directory_has_its_kind() {
    use GitFile::{
        Config, HeadReflog, Object, Plain, RebaseSteps, Reflog, Reftable, ReftableList, Temporary,
    };
    let object = format!("objects/ab/{}", "c".repeat(62));
    let invalid_objects =
        [format!("objects/zz/{}", "c".repeat(38)), format!("objects/ab/{}", "z".repeat(38))];
    for (entry, access, path, expected) in [
        (EntryKind::File, Stat, "hooks/pre-commit", Some(Plain)),
        (EntryKind::File, Read, "config.worktree", Some(Config)),
        (EntryKind::File, MoveTo, "config.worktree", None),
        (EntryKind::File, Write, "logs/HEAD", Some(HeadReflog)),
        (EntryKind::File, Write, "logs/refs/heads/a", Some(Reflog)),
        (EntryKind::File, Read, "logs/refs/heads/a.lock", None),
        (EntryKind::Absent, Write, "logs/refs/heads/a.lock", Some(Temporary)),
        (EntryKind::File, Read, "config.lock", None),
        (EntryKind::Absent, Write, "config.lock", Some(Temporary)),
        (EntryKind::File, MoveTo, "reftable/tables.list", Some(ReftableList)),
        (EntryKind::File, MoveTo, "reftable/a.log", Some(Reftable)),
        (EntryKind::File, MoveTo, "reftable/a.b.ref", None),
        (EntryKind::Absent, Write, "reftable/a.temp", Some(Temporary)),
        (EntryKind::Absent, MakeFolder, "reftable/a.temp", None),
        (EntryKind::Absent, MakeFolder, "objects/ab", Some(Plain)),
        (EntryKind::File, Delete, "objects/ab", None),
        (EntryKind::Absent, MakeFolder, "objects/abc", None),
        (EntryKind::Absent, MakeFolder, "objects/zz", None),
        (EntryKind::Absent, Write, "objects/ab/tmp_obj", Some(Temporary)),
        (EntryKind::Absent, Write, &object, None),
        (EntryKind::Absent, MoveTo, &object, Some(Object)),
        (EntryKind::File, Read, &invalid_objects[0], None),
        (EntryKind::File, Read, &invalid_objects[1], None),
        (EntryKind::File, MoveTo, "sequencer/todo", Some(RebaseSteps)),
        (EntryKind::File, Write, "sequencer/head", Some(Plain)),
        (EntryKind::File, Write, "HEAD.lock", Some(Plain)),
        (EntryKind::File, Write, "description", None),
    ] {
        let decision = check("cwd://.git", with_entry(entry), access, &format!(".git/{path}"));
        assert_eq!(decision.ok().flatten(), expected, "{access:?} {path}");
    }
}

#[test]
fn a_denial_names_the_gravest_protection() {
    let find_class = |access, path| match check("*", Facts::default(), access, path).unwrap_err().reason {
        Reason::Protected(class, _) => Some(class),
        _ => None,
    };
    assert_eq!(find_class(Write, ".github/.env"), Some(Class::Credentials));
    assert_eq!(find_class(Move, ".config"), Some(Class::Hidden));
    assert_eq!(find_class(Read, "a/.git/config"), Some(Class::Git));
    assert_eq!(
        check("*", Facts::default(), Read, "a/.git/config").unwrap_err().needs().unwrap(),
        "fs_read cwd://a/.git"
    );
}
