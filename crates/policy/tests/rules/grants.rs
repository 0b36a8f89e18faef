//! How requests and the operator's answers make an authority.

use capsule_policy::*;

use crate::capabilities;

fn reads(scopes: &str) -> Capabilities {
    scopes.split_whitespace().map(|scope| Kind::FsRead.parse(&format!("cwd://{scope}")).unwrap()).collect()
}

#[test]
fn authority_is_what_was_requested_and_granted() {
    let held = |requests: &str, granted: &str, narrowed: &str| {
        let list = |scopes| capabilities(&format!("fs_read = [{scopes}]"));
        let grants = Grants { granted: list(granted), narrowed: list(narrowed) };
        Authority::new(&list(requests), &grants).map(|authority| authority.held().to_string()).ok()
    };
    assert_eq!(held("'cwd://src'", "'cwd://'", "").unwrap(), "fs_read cwd://src");
    assert_eq!(held("", "'cwd://'", "").unwrap(), "nothing");
    assert_eq!(held("'cwd://'", "", ""), None);
    assert_eq!(held("'cwd://'", "'cwd://src'", ""), None);
    assert_eq!(held("'cwd://'", "'cwd://src', '/etc'", "'cwd://'").unwrap(), "fs_read cwd://src");
    assert_eq!(held("'cwd://'", "", "'cwd://'").unwrap(), "nothing");
    // A manifest cannot name a protected path on the operator's behalf.
    assert_eq!(held("'cwd://.env'", "'cwd://'", ""), None);
    assert_eq!(held("'cwd://'", "'cwd://', 'cwd://.env'", "").unwrap(), "fs_read cwd://, fs_read cwd://.env");
}

#[test]
fn an_upgrade_keeps_back_what_the_operator_kept_back() {
    let earlier = capabilities("fs_read = ['cwd://']\nnet = ['a.example']");
    let grants =
        Grants::all(&earlier).limited_to(&capabilities("fs_read = ['cwd://src']"), &earlier).unwrap();
    let later = capabilities("fs_read = ['cwd://', 'cwd://private']\nkv = ['self']");
    assert_eq!(grants.carried_over(&earlier, &later).granted.to_string(), "fs_read cwd://src, kv self");

    let nothing = Capabilities::default();
    let after_a_gap = grants.carried_over(&earlier, &nothing).carried_over(&nothing, &earlier);
    assert_eq!(after_a_gap.granted.to_string(), "net a.example");

    let (with, without) = (capabilities("fs_read = ['*', 'cwd://.env']"), capabilities("fs_read = ['*']"));
    assert_eq!(Grants::all(&with).carried_over(&with, &without).granted, without);
}

#[test]
fn what_an_upgrade_carries_over() {
    for (earlier, granted, later, expected) in [
        (".", "a", ". b", "a"),
        ("a", "", ".", ""),
        ("a b", "a", ".", ""),
        ("a b", "a", "a b c", "a c"),
        ("a b", "a b", "a", "a"),
        (". .env", ".env", ".", ".env"),
        (".", ". .env", ".", ". .env"),
        (".", "a b", "a", "a"),
    ] {
        let (earlier, mut grants) = (reads(earlier), Grants { granted: reads(granted), ..Grants::default() });
        grants = grants.carried_over(&earlier, &reads(later));
        assert_eq!(grants.granted, reads(expected), "{earlier}; {granted}; {later}");
    }
}

#[test]
fn a_grant_answers_a_request_and_a_revocation_takes_all_that_it_names() {
    let (requests, nothing) = (reads("a/b c"), Grants::default());
    for (more, is_accepted) in [("a/b", true), ("a", true), ("c/d", true), ("a/other", false)] {
        assert_eq!(nothing.with(&reads(more), &requests).is_ok(), is_accepted, "{more}");
    }
    let all = Grants::all(&requests);
    assert_eq!(
        all.without(&reads("a"), &requests),
        Ok(Grants { granted: reads("c"), narrowed: reads("a/b") })
    );
    assert!(matches!(all.without(&reads("c/d"), &requests), Err(GrantError::PartOfWider { .. })));
    assert!(matches!(all.without(&reads("e"), &requests), Err(GrantError::NotHeld(_))));
}

#[test]
fn an_exact_authority_takes_only_the_files_that_it_names() {
    let exact = |granted| Authority::exact(&reads("a"), &Grants::all(&granted)).map(|it| it.held().clone());
    assert_eq!(exact(reads("a b")), Ok(reads("a")));
    assert!(matches!(exact(reads(".")), Err(GrantError::Ungranted(_))));
    assert!(matches!(exact(capabilities("kv = ['self']")), Err(GrantError::NotForJson(_))));
}

#[test]
fn an_approval_serves_whom_it_names_and_keeps_its_answer() {
    let workspace =
        Workspace { path: std::path::Path::new("/project").into(), origin: WorkspaceOrigin::Named };
    let (alice, mut approval) = ("alice".parse::<Principal>().unwrap(), Approval::default());
    assert!(approval.serves(&alice, &workspace));
    approval.only_for = Some([alice.clone()].into());
    assert!(approval.serves(&alice, &workspace) && !approval.serves(&Principal::default(), &workspace));
    let answer = Grants { granted: reads("a"), narrowed: reads(".") };
    approval.set_answer(answer.clone());
    let written = toml::to_string(&approval).unwrap();
    assert_eq!(toml::from_str::<Approval>(&written).unwrap().answer(), answer);
    assert!(!written.contains("reveal"), "{written}");
}
