//! Each top-level module of a crate imports only from those below it. `lib.rs` is above them all.

use std::collections::BTreeSet;

use rstest::rstest;

use crate::source::{self, Modules};

/// Top first.
const UCP: &[&str] =
    &["api", "raw", "worker", "wireup", "proto", "matching", "core", "dt", "mem", "wire", "config"];
const CAPI: &[&str] = &[
    "resources",
    "log",
    "compat",
    "calls",
    "device",
    "operation",
    "progress",
    "active",
    "completion",
    "worker",
    "sleep",
    "handlers",
    "listener",
    "endpoint",
    "loans",
    "context",
    "request",
    "datatype",
    "conditions",
    "boundary",
    "reserve",
    "status_text",
    "jump",
    "abi",
];

/// The top-level modules that `crate::name` may lead to: itself, or those that the root takes it from.
fn sources(modules: &Modules, name: &str) -> Vec<String> {
    let is_module = |name: &str| modules.contains_key(&[name.to_owned()][..]);
    if is_module(name) {
        return vec![name.to_owned()];
    } else if name == "*" {
        return modules.keys().filter_map(|path| path.first().cloned()).collect();
    }
    let imported_as = |wanted: &str| -> Vec<_> {
        let uses = modules[&[][..]].uses().filter(|(_, name, _)| name == wanted);
        uses.map(|(path, ..)| source::absolute(&[], &path).unwrap_or(path).remove(0)).collect()
    };
    let named = Some(imported_as(name)).filter(|named| !named.is_empty());
    named.unwrap_or_else(|| imported_as("*")).into_iter().filter(|first| is_module(first)).collect()
}

/// What breaks the `order`.
fn faults(modules: &Modules, order: &[&str]) -> BTreeSet<String> {
    let rank = |name: &str| order.iter().position(|it| *it == name);
    let mut faults = BTreeSet::new();
    // A module with no code, such as one that holds a page of the manual, needs no place.
    for (path, module) in modules.iter().filter(|(path, it)| !path.is_empty() && !it.items.is_empty()) {
        let Some(own) = rank(&path[0]) else {
            faults.insert(format!("{} is not in the list", path[0]));
            continue;
        };
        for (used, _) in source::paths(&module.tokens) {
            // A lone `crate` or `super` is a visibility.
            let Some(target) = source::absolute(path, &used).filter(|_| used.len() > 1) else { continue };
            for higher in sources(modules, target.first().map_or("*", String::as_str)) {
                if higher != path[0] && rank(&higher).is_some_and(|rank| rank < own) {
                    faults.insert(format!("{} imports {} from {higher}", module.file, used.join("::")));
                }
            }
        }
    }
    faults
}

#[rstest]
#[case::ucp("ucp", UCP)]
#[case::capi("ucp/capi", CAPI)]
fn imports_point_down(#[case] folder: &str, #[case] order: &[&str]) {
    let faults = faults(&source::read(folder), order);
    assert!(faults.is_empty(), "{faults:#?}");
}

fn faults_with(inner: &str, order: &[&str]) -> Vec<String> {
    let modules = source::made_up(&[
        (
            "lib.rs",
            "mod high; mod low; pub use high::{Named as Renamed, *}; pub use low::Low; pub use std::fmt;",
        ),
        ("high.rs", "use crate::low::Low; pub struct Named(crate::Low); pub struct Globbed;"),
        ("low/mod.rs", "mod inner; pub struct Low;"),
        ("low/inner.rs", inner),
    ]);
    faults(&modules, order).into_iter().collect()
}

#[rstest]
#[case::plain("use crate::high::Named;", "crate::high::Named")]
#[case::nested("use crate::{low::Low, high::{self}};", "crate::high")]
#[case::inline("fn f() { let _ = crate::high::Globbed; }", "crate::high::Globbed")]
#[case::relative("type T = super::super::high::Named;", "super::super::high::Named")]
#[case::in_a_module("mod tests { use super::super::super::high; }", "super::super::super::high")]
#[case::in_a_macro("fn f() { drop(vec![crate::high::Globbed]); }", "crate::high::Globbed")]
#[case::exported("use crate::Renamed;", "crate::Renamed")]
#[case::exported_by_a_glob("use crate::Globbed;", "crate::Globbed")]
#[case::everything("use crate::*;", "crate::*")]
fn an_upward_import_is_found(#[case] text: &str, #[case] path: &str) {
    assert_eq!(faults_with(text, &["high", "low"]), [format!("low/inner.rs imports {path} from high")]);
}

#[test]
fn other_imports_pass_and_a_module_has_to_be_listed() {
    let text = "use crate::{Low, fmt}; pub(crate) use super::*; pub(in crate::low) struct High;";
    assert_eq!(faults_with(text, &["high", "low"]), [""; 0]);
    assert_eq!(faults_with(text, &["high"]), ["low is not in the list"]);
}
