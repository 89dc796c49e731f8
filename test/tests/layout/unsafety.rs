//! `unsafe` is denied in the workspace, and ucp and its Python package allow it only in the modules that handle the
//! user's memory.

use std::collections::BTreeSet;

use crate::source::{self, Modules};

const ALLOWED: &[&str] =
    &["dt", "mem/flush_byte", "mem/map", "mem/shared", "raw", "worker/stand_in", "api/buffer"];

/// The files outside `allowed` that use `unsafe`, or name the lint against it.
fn faults(modules: &Modules, allowed: &[&str]) -> BTreeSet<String> {
    let is_allowed = |path: &[String]| (1..=path.len()).any(|len| allowed.contains(&&*path[..len].join("/")));
    let is_unsafe = |(path, _): &(Vec<String>, String)| matches!(&*path[0], "unsafe" | "unsafe_code");
    (modules.iter())
        .filter(|(path, module)| !is_allowed(path) && source::paths(&module.tokens).iter().any(is_unsafe))
        .map(|(_, module)| module.file.clone())
        .collect()
}

#[test]
fn unsafe_stays_in_its_modules() {
    let faults = faults(&source::read("ucp"), ALLOWED);
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn the_python_package_is_unsafe_only_where_it_borrows_and_never_uses_the_raw_api() {
    let modules = source::read("ucp/python");
    let faults = faults(&modules, &["foreign"]);
    assert!(faults.is_empty(), "{faults:#?}");
    let mut paths = modules.values().flat_map(|module| source::paths(&module.tokens));
    assert_eq!(paths.find(|(path, _)| path.starts_with(&["ucp".into(), "raw".into()])), None);
}

#[test]
fn unsafe_elsewhere_is_found() {
    let modules = source::made_up(&[
        ("lib.rs", "mod api; mod core; mod wire;"),
        ("api/mod.rs", "mod buffer { unsafe fn f() {} } mod post;"),
        ("api/post.rs", "fn f() { m!(unsafe {}) }"),
        ("core.rs", "#![allow(unsafe_code)]"),
        ("wire.rs", "/// Nothing unsafe.\nfn f() {}"),
    ]);
    assert_eq!(Vec::from_iter(faults(&modules, ALLOWED)), ["api/post.rs", "core.rs"]);
}
