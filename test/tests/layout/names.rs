//! A program that depends on ucp alone can name each type that it meets there.
//!
//! It meets those in the public fields and signatures of what ucp exports, from whichever crate that comes. A trait of
//! ucp's own may go unnamed, since that is how one is sealed. A trait of a lower crate needs a name, but whoever
//! implements it works at that layer, so its methods are not followed.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{Attribute, ImplItem, Item, TraitItem};

use crate::source::{self, Modules, Segments, is_public};

/// A module or an item of one.
struct Definition {
    is_public: bool,
    is_trait: bool,
    /// The part of it that a user sees.
    face: TokenStream,
}

/// Every path here starts with its crate's name.
#[derive(Default)]
struct Workspace {
    definitions: BTreeMap<Segments, Definition>,
    /// Each module's imports.
    uses: BTreeMap<Segments, Vec<(Segments, String, bool)>>,
    /// The module of each inherent `impl`, its type as written there, and its public signatures.
    impls: Vec<(Segments, Segments, TokenStream)>,
}

fn is_hidden(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| attribute.to_token_stream().to_string().contains("doc (hidden)"))
}

fn child(module: &[String], name: impl ToString) -> Segments {
    [module, &[name.to_string()]].concat()
}

impl Workspace {
    fn add(&mut self, name: &str, modules: Modules) {
        for (path, module) in modules {
            let path = [vec![name.to_owned()], path].concat();
            self.uses.insert(path.clone(), module.uses().collect());
            module.items.iter().for_each(|item| self.add_item(&path, item));
        }
    }

    fn add_item(&mut self, module: &[String], item: &Item) {
        let (name, visibility, face) = match item {
            Item::Mod(it) => (&it.ident, &it.vis, quote!()),
            Item::Type(it) => (&it.ident, &it.vis, it.ty.to_token_stream()),
            Item::Fn(it) => (&it.sig.ident, &it.vis, it.sig.to_token_stream()),
            Item::Const(it) => (&it.ident, &it.vis, it.ty.to_token_stream()),
            Item::Struct(it) => {
                let types = it.fields.iter().filter(|field| is_public(&field.vis)).map(|field| &field.ty);
                (&it.ident, &it.vis, quote!(#(#types),*))
            }
            Item::Enum(it) => {
                let types = it.variants.iter().flat_map(|variant| &variant.fields).map(|field| &field.ty);
                (&it.ident, &it.vis, quote!(#(#types),*))
            }
            Item::Trait(it) => {
                let methods = it.items.iter().filter_map(|item| match item {
                    TraitItem::Fn(method) if module[0] == "ucp" => Some(&method.sig),
                    _ => None,
                });
                (&it.ident, &it.vis, quote!(#(#methods),*))
            }
            Item::Impl(it) if it.trait_.is_none() => {
                let methods = it.items.iter().filter_map(|item| match item {
                    ImplItem::Fn(it) if is_public(&it.vis) && !is_hidden(&it.attrs) => Some(&it.sig),
                    _ => None,
                });
                let own = source::paths(&it.self_ty).remove(0).0;
                return self.impls.push((module.to_vec(), own, quote!(#(#methods),*)));
            }
            // Options and flags are declared by macros, in a form that starts as a struct or an enum does.
            Item::Macro(it) if it.ident.is_none() => {
                let tokens: Vec<_> = it.mac.tokens.clone().into_iter().collect();
                for (at, head) in tokens.windows(3).enumerate() {
                    let keywords = format!("{} {}", head[0], head[1]);
                    if let "pub struct" | "pub enum" = &*keywords {
                        let body = tokens[at..].iter().find(|token| token.to_string().starts_with('{'));
                        let face = body.filter(|_| keywords == "pub struct").to_token_stream();
                        let definition = Definition { is_public: true, is_trait: false, face };
                        self.definitions.insert(child(module, &head[2]), definition);
                    }
                }
                return;
            }
            _ => return,
        };
        let definition =
            Definition { is_public: is_public(visibility), is_trait: matches!(item, Item::Trait(_)), face };
        // A function that shares a module's name must not hide it.
        if !matches!(item, Item::Fn(_)) || !self.definitions.contains_key(&child(module, name)) {
            self.definitions.insert(child(module, name), definition);
        }
    }

    /// Where the thing that `path` names in `module` is defined, if that is in the workspace.
    fn resolve(&self, module: &[String], path: &[String], depth: usize) -> Option<Segments> {
        let (start, rest) = match source::absolute(&module[1..], path) {
            Some(rest) => (module[..1].to_vec(), rest),
            None if self.uses.contains_key(&path[..1]) => (path[..1].to_vec(), path[1..].to_vec()),
            None => (module.to_vec(), path.to_vec()),
        };
        rest.iter().try_fold(start, |at, name| {
            let Some(uses) = self.uses.get(&at).filter(|_| name != "*") else { return Some(at) };
            if self.definitions.contains_key(&child(&at, name)) {
                return Some(child(&at, name));
            }
            let depth = depth.checked_sub(1)?;
            if let Some((path, ..)) = uses.iter().find(|(_, alias, _)| alias == name) {
                return self.resolve(&at, path, depth);
            }
            let mut globs = uses.iter().filter(|(_, alias, _)| alias == "*");
            globs.find_map(|(path, ..)| self.resolve(&at, &child(&path[..path.len() - 1], name), depth))
        })
    }

    fn find(&self, module: &[String], path: &[String]) -> Option<Segments> {
        // Globs can lead in a circle.
        self.resolve(module, path, 8)
    }

    /// All that can be named through ucp.
    fn exported(&self) -> BTreeSet<Segments> {
        let (mut exported, mut waiting) = (BTreeSet::new(), vec![vec!["ucp".to_owned()]]);
        while let Some(at) = waiting.pop() {
            if let (true, Some(uses)) = (exported.insert(at.clone()), self.uses.get(&at)) {
                waiting.extend(uses.iter().filter(|it| it.2).filter_map(|(path, ..)| self.find(&at, path)));
                let own =
                    self.definitions.iter().filter(|(path, it)| it.is_public && path[..path.len() - 1] == at);
                waiting.extend(own.map(|(path, _)| path.clone()));
            }
        }
        exported
    }

    fn faults(&self) -> BTreeSet<String> {
        let exported = self.exported();
        let own = self.definitions.iter().map(|(path, it)| (path.clone(), &path[..path.len() - 1], &it.face));
        let impls = self.impls.iter().filter_map(|(at, of, face)| Some((self.find(at, of)?, &at[..], face)));
        let mut faults = BTreeSet::new();
        for (owner, module, face) in own.chain(impls).filter(|(owner, ..)| exported.contains(owner)) {
            let is_type = |path: &Segments| path[path.len() - 1].starts_with(char::is_uppercase);
            let met = source::paths(face).into_iter().filter_map(|(path, _)| self.find(module, &path));
            for path in met.filter(|path| is_type(path) && !exported.contains(path)) {
                let is_constant = !path[path.len() - 1].contains(char::is_lowercase);
                if !(is_constant || (path[0] == "ucp" && self.definitions[&path].is_trait)) {
                    faults.insert(format!("{} names {}", owner.join("::"), path.join("::")));
                }
            }
        }
        faults
    }
}

#[test]
fn each_type_in_the_public_api_can_be_named_through_ucp() {
    let mut workspace = Workspace::default();
    ["ucs", "uct", "ucp"].into_iter().for_each(|name| workspace.add(name, source::read(name)));
    assert!(workspace.exported().len() > 80);
    let faults = workspace.faults();
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn a_type_with_no_name_is_found() {
    let mut workspace = Workspace::default();
    let lower = "pub struct Field; pub struct Result; pub struct Private; pub struct Named(pub Field);";
    workspace.add("ucs", source::made_up(&[("lib.rs", lower)]));
    let upper = "mod inner { use ucs::*; pub struct Worker(Private); impl Worker { pub fn f(_: Named) -> Result {} } }
        pub use {inner::*, ucs::Named};";
    workspace.add("ucp", source::made_up(&[("lib.rs", upper)]));
    assert_eq!(
        Vec::from_iter(workspace.faults()),
        ["ucp::inner::Worker names ucs::Result", "ucs::Named names ucs::Field"]
    );
}
