//! Components built without the SDK.

mod python;

use capsule_host::policy::Digest;
use serde_json::{Value, json};

use crate::support::site::{Ran, Site};

/// A component with `items`, which can lift these core functions. `echo` returns its parameters,
/// which must be too many to be passed flat; `count` counts its calls; `zeros` returns that many.
fn component(items: &str) -> Vec<u8> {
    wat::parse_str(format!(
        r#"(component
          (core module $m
            (memory (export "memory") 40)
            (global $free (mut i32) (i32.const 1048576))
            (global $calls (mut i32) (i32.const 0))
            (func (export "realloc") (param i32 i32 i32 i32) (result i32)
              (global.get $free)
              (global.set $free
                (i32.and (i32.add (i32.add (global.get $free) (local.get 3)) (i32.const 7)) (i32.const -8))))
            (func (export "echo") (param i32) (result i32) (local.get 0))
            (func (export "count") (result i32)
              (global.set $calls (i32.add (global.get $calls) (i32.const 1))) (global.get $calls))
            (func (export "zeros") (param i32) (result i32)
              (i32.store (i32.const 0) (i32.const 8)) (i32.store (i32.const 4) (local.get 0)) (i32.const 0))
            (func (export "divide") (param f64 f64) (result f64) (f64.div (local.get 0) (local.get 1)))
            (func (export "take") (param i32))
            (func (export "spin") (loop $again (br $again))))
          (core instance $i (instantiate $m))
          (alias core export $i "memory" (core memory $memory))
          (alias core export $i "realloc" (core func $realloc))
          (func $count (result u32) (canon lift (core func $i "count")))
          (func $spin (canon lift (core func $i "spin")))
          {items})"#
    ))
    .unwrap()
}

fn lift(core: &str) -> String {
    format!(r#"(canon lift (core func $i "{core}") (memory $memory) (realloc $realloc))"#)
}

/// A function that returns its first parameter. The second is left out by callers, and only makes
/// the parameters arrive in memory. `ty` must take more than one core value.
fn echo(name: &str, ty: &str) -> String {
    format!(
        r#"(func (export "{name}") (param "value" {ty}) (param "padding" (option (tuple {}))) (result {ty}) {})"#,
        "u8 ".repeat(16),
        lift("echo")
    )
}

fn named(name: &str, ty: &str) -> String {
    format!(r#"(type ${name}-inner {ty}) (export ${name} "{name}" (type ${name}-inner))"#)
}

fn add(site: &Site, artifact: &[u8], tools: &[&str]) -> Ran {
    let manifest = format!(
        "[package]\nname = 'plain'\nversion = '1'\n[guest]\nruntime = 'wasm'\nentry = 'guest.wasm'\n\
         sha256 = '{}'\n[contributes]\ntools = {tools:?}",
        Digest::of(artifact)
    );
    site.write("../plain/Capsule.toml", manifest);
    site.write("../plain/guest.wasm", artifact);
    site.capsule(&["add", "../plain", "--yes"])
}

fn call(site: &Site, tool: &str, arguments: Value) -> Ran {
    site.capsule(&["call", tool, "--json", &arguments.to_string()])
}

fn descriptor(site: &Site, tool: &str) -> Value {
    serde_json::to_value(site.host().0.catalog().unwrap().tool(&site.host().1, tool).unwrap().descriptor())
        .unwrap()
}

#[test]
fn every_value_type_goes_in_and_comes_back() {
    // A type, values that it takes, and values that it refuses.
    let rows = [
        ("bool", json!([true, false]), json!([1, null])),
        ("u8", json!([0, 255]), json!([-1, 256, 1.5, "1"])),
        ("s8", json!([-128, 127]), json!([-129, 128])),
        ("u16", json!([65535]), json!([65536])),
        ("s16", json!([-32768, 32767]), json!([-32769, 32768])),
        ("u32", json!([u32::MAX]), json!([-1, 1_u64 << 32])),
        ("s32", json!([i32::MIN, i32::MAX]), json!([1_u64 << 31])),
        (
            "u64",
            json!([0, (1_u64 << 53) - 1, "9007199254740992", "18446744073709551615"]),
            json!([-1, 1_u64 << 53, "-1", "ten", "18446744073709551616"]),
        ),
        (
            "s64",
            json!([-5, "-9007199254740993", "-9223372036854775808", "9223372036854775807"]),
            json!([-(1_i64 << 53), "9223372036854775808"]),
        ),
        ("f32", json!([0.1, -2.5]), json!([1e39, "1"])),
        ("f64", json!([0.1, 1e300]), json!([null])),
        ("char", json!(["a", "🦀"]), json!(["", "ab"])),
        ("string", json!(["", "é\"\n\0"]), json!([1])),
        ("(list (list u8))", json!([[], [[1, 2], []]]), json!([[1], [[256]]])),
        ("(tuple string s8)", json!([["a", -1]]), json!([["a"], ["a", 1, 2], [1, "a"]])),
        (
            "$point",
            json!([{ "x-pos": 1, "label": "a" }, { "x-pos": 1, "label": null }]),
            json!([{}, { "x-pos": 1, "other": 1 }]),
        ),
        (
            "$shape",
            json!(["dot", { "circle": 2 }, { "word": "a" }]),
            json!(["circle", { "dot": null }, {}, { "circle": 2, "word": "a" }]),
        ),
        ("$color", json!(["red", "dark-green"]), json!(["blue", 0])),
        ("$rights", json!([[], ["read", "write"]]), json!([["run"], ["read", "read"]])),
        ("(option $color)", json!([null, "red"]), json!(["blue"])),
        ("(option $shape)", json!([null, "dot", { "circle": 1 }]), json!([1])),
        ("(option u64)", json!([null, 1, "9007199254740993"]), json!([-1])),
        ("(option (option u8))", json!([null, { "some": null }, { "some": 1 }]), json!([1])),
        (
            "(result u8 (error string))",
            json!([{ "ok": 1 }, { "err": "no" }]),
            json!([1, "ok", { "ok": "a" }]),
        ),
        ("(result)", json!(["ok", "err"]), json!([{ "ok": null }])),
    ];
    let mut items = [
        named("point", r#"(record (field "x-pos" s32) (field "label" (option string)))"#),
        named("shape", r#"(variant (case "dot") (case "circle" u32) (case "word" string))"#),
        named("color", r#"(enum "red" "dark-green")"#),
        named("rights", r#"(flags "read" "write")"#),
    ]
    .concat();
    let tools: Vec<_> = (0..rows.len()).map(|row| format!("echo{row}")).collect();
    items.extend(tools.iter().zip(&rows).map(|(tool, (ty, ..))| echo(tool, &format!("(list {ty})"))));
    let site = Site::new();
    add(&site, &component(&items), &tools.iter().map(String::as_str).collect::<Vec<_>>()).ok();

    let (host, caller) = site.host();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let echo = |tool: &str, values: &Value| {
        let output = runtime.block_on(host.call(&caller, tool, json!({ "value": values })));
        output
            .map(|output| serde_json::from_str::<Value>(output.as_str()).unwrap())
            .map_err(|e| e.to_string())
    };
    for (tool, (ty, taken, refused)) in tools.iter().zip(&rows) {
        assert_eq!(echo(tool, taken).as_ref(), Ok(taken), "{ty}");
        for value in refused.as_array().unwrap() {
            let error = echo(tool, &json!([value])).expect_err(&format!("{ty} took {value}"));
            assert!(error.starts_with("invalid arguments"), "{ty}, {value}: {error}");
        }
    }
    for (ty, given, returned) in [
        ("u8", json!([2.0]), json!([2])),
        ("u64", json!(["7"]), json!([7])),
        ("$point", json!([{ "x-pos": 1 }]), json!([{ "x-pos": 1, "label": null }])),
    ] {
        assert_eq!(echo(&tools[rows.iter().position(|row| row.0 == ty).unwrap()], &given), Ok(returned));
    }
}

#[test]
fn results_become_text_json_or_errors() {
    let items = [
        named("fault", r#"(variant (case "busy") (case "code" u8))"#),
        echo("text", "string"),
        echo("maybe", "(option u8)"),
        echo("try", "(result string (error string))"),
        echo("typed", "(result (error $fault))"),
        echo("bare", "(result u8)"),
        format!(
            r#"(func (export "divide") (param "a" f64) (param "b" f64) (result f64) {})"#,
            lift("divide")
        ),
        format!(r#"(func (export "take") (param "n" u8) {})"#, lift("take")),
    ];
    let site = Site::new();
    add(&site, &component(&items.concat()), &["text", "maybe", "try", "typed", "bare", "divide", "take"])
        .ok();
    let echo = |tool, value: Value| call(&site, tool, json!({ "value": value }));
    assert_eq!(site.capsule(&["call", "text", "value=\"42\""]).ok().stdout, "\"42\"\n");
    assert_eq!(site.capsule(&["call", "maybe", "value=42"]).json(), 42);
    assert_eq!(site.capsule(&["call", "maybe"]).json(), Value::Null);
    site.capsule(&["call", "text"]).fails(&["value", "required"]);
    assert_eq!(echo("try", json!({ "ok": "fine" })).ok().stdout, "fine\n");
    echo("try", json!({ "err": "no luck" })).fails(&["no luck"]);
    assert_eq!(echo("typed", json!("ok")).json(), Value::Null);
    echo("typed", json!({ "err": "busy" })).fails(&["busy"]);
    echo("typed", json!({ "err": { "code": 7 } })).fails(&[r#"{"code":7}"#]);
    echo("bare", json!("err")).fails(&["returned an error"]);
    assert_eq!(site.capsule(&["call", "take", "n=1"]).json(), Value::Null);
    for (a, b, quotient) in [(1, 2, "0.5\n"), (1, 0, "Infinity\n"), (-1, 0, "-Infinity\n"), (0, 0, "NaN\n")] {
        assert_eq!(call(&site, "divide", json!({ "a": a, "b": b })).ok().stdout, quotient);
    }
}

fn interface(name: &str, functions: &[&str]) -> String {
    let functions: String =
        functions.iter().map(|name| format!(r#"(export "{name}" (func $count))"#)).collect();
    format!(r#"(instance $"{name}" {functions}) (export "{name}" (instance $"{name}"))"#)
}

#[test]
fn each_function_has_a_name_of_its_own_and_a_manifest_picks_among_them() {
    let long = "a".repeat(70);
    let artifact = component(
        &[
            r#"(export "get" (func $count))"#.into(),
            interface("one:shop/cart@1.0.0", &["get", "clear-all", &long]),
            interface("two:shop/cart", &["get"]),
            interface("inline", &["get"]),
            interface("wasi:cli/run@0.2.0", &["run"]),
            interface("exports", &["init"]),
            r#"(type $r (resource (rep i32))) (export $file "file" (type $r))"#.into(),
            format!(r#"(func (export "close") (param "file" (own $file)) {})"#, lift("take")),
        ]
        .concat(),
    );
    let (site, cut) = (Site::new(), format!("{}_2", &long[..59]));
    let offered = format!("are: get, cart_get, clear-all, {cut}, cart_get_2, inline_get\n");
    add(&site, &artifact, &["run"]).fails(&["lists `run`", &offered]);
    add(&site, &artifact, &["close"]).fails(&["`close` uses a resource"]);
    add(&site, &artifact, &["cart_get_2", &cut]).ok();
    assert_eq!(descriptor(&site, "cart_get_2")["description"], "two:shop/cart#get: func() -> u32");
    assert_eq!(site.capsule(&["call", &cut]).json(), 1);
    site.capsule(&["call", "get"]).fails(&["get"]);

    add(&site, &component(&interface("wasi:cli/run@0.2.0", &["run"])), &["run"]).fails(&["nor a function"]);
    let needy = wat::parse_str(r#"(component (import "some:other/thing" (instance (export "f" (func)))))"#);
    add(&site, &needy.unwrap(), &[]).fails(&["does not provide", "some:other/thing"]);
    add(&site, &component("(type (stream u8))"), &[]).fails(&["stream"]);
    let crowd: String = (0..1025).map(|n| format!(r#"(export "f{n}" (func $count))"#)).collect();
    add(&site, &component(&crowd), &["f0"]).fails(&["more than 1024 functions"]);
}

#[test]
fn doc_comments_are_descriptions() {
    let docs = json!({
        "worlds": { "w": {
            "func_exports": { "top": { "docs": "At the top." } },
            "interface_exports": { "inline": { "funcs": { "inner": { "docs": "Inline." } } } },
        } },
        "interfaces": { "cart": { "funcs": { "old": "As version 0 has it." } } },
    });
    let with = |section: &str| {
        let items = [
            r#"(export "top" (func $count))"#.into(),
            interface("inline", &["inner"]),
            interface("one:shop/cart@1.0.0", &["old", "silent"]),
            format!(r#"(@custom "package-docs" "\01{}")"#, section.escape_default()),
        ];
        let (site, tools) = (Site::new(), ["top", "inner", "old", "silent"]);
        add(&site, &component(&items.concat()), &tools).ok();
        tools.map(|tool| descriptor(&site, tool)["description"].clone())
    };
    assert_eq!(
        with(&docs.to_string()),
        ["At the top.", "Inline.", "As version 0 has it.", "one:shop/cart@1.0.0#silent: func() -> u32"]
    );
    assert_eq!(with("{ broken")[0], "top: func() -> u32");
}

#[test]
fn types_that_expand_vastly_are_refused() {
    let doubled = |leaf: &str, levels: usize| {
        let mut items = named("t0", &format!(r#"(enum "{leaf}")"#));
        items.extend((0..levels).map(|level| format!("(type $t{} (tuple $t{level} $t{level}))", level + 1)));
        items += r#"(export "count" (func $count))"#;
        component(&(items + &echo("echo", &format!("(list $t{levels})"))))
    };
    let site = Site::new();
    add(&site, &doubled("a", 14), &["echo"]).fails(&["`echo` has types that are too large", "maxJsonNodes"]);
    add(&site, &doubled(&"a".repeat(90_000), 9), &["echo"]).fails(&["too large", "maxFrameBytes"]);
    add(&site, &doubled("a", 14), &["count"]).ok();
    add(&site, &doubled("a", 4), &["echo"]).ok();
}

#[test]
fn calls_are_fresh_and_within_the_limits() {
    let fields: String = (0..100).map(|field| format!(r#"(field "f{field}" (option u8))"#)).collect();
    let items = [
        r#"(export "count" (func $count)) (export "spin" (func $spin))"#.into(),
        format!(r#"(func (export "bytes") (param "n" u32) (result (list u8)) {})"#, lift("zeros")),
        format!(r#"(func (export "text") (param "n" u32) (result (tuple string)) {})"#, lift("zeros")),
        named("sparse", &format!("(record {fields})")),
        echo("echo", "(list $sparse)"),
    ];
    let site = Site::new();
    site.configure("[limits]\nmaxFrameBytes = 100000");
    add(&site, &component(&items.concat()), &["count", "spin", "bytes", "text", "echo"]).ok();

    let (host, caller) = site.host();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    for _ in 0..3 {
        assert_eq!(runtime.block_on(host.call(&caller, "count", json!({}))).unwrap().as_str(), "1");
    }
    assert_eq!(site.capsule(&["call", "bytes", "n=1000"]).json(), json!(vec![0; 1000]));
    // As JSON these would fit. It is the host's copy that does not.
    site.capsule(&["call", "bytes", "n=40000"]).fails(&["maxFrameBytes"]);
    assert_eq!(site.capsule(&["call", "text", "n=1000"]).json(), json!(["\0".repeat(1000)]));
    site.capsule(&["call", "text", "n=40000"]).fails(&["maxFrameBytes"]);
    assert_eq!(call(&site, "echo", json!({ "value": [{}] })).json()[0]["f99"], Value::Null);
    call(&site, "echo", json!({ "value": vec![json!({}); 100] })).fails(&["as WIT values", "maxFrameBytes"]);

    site.configure("callTimeoutMs = 100");
    site.capsule(&["call", "spin"]).fails(&["callTimeoutMs"]);
}
