//! A crate's modules, and the paths in their tokens. Tokens show what is inside a macro too.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Item, Visibility};

/// A path, as its segments.
pub type Segments = Vec<String>;

pub struct Module {
    /// From the crate's `src`.
    pub file: String,
    /// Those that are modules have lost their contents.
    pub items: Vec<Item>,
    /// Its items and its own attributes.
    pub tokens: TokenStream,
}

/// By their paths from the crate's root.
pub type Modules = BTreeMap<Segments, Module>;

/// The crate in `folder` of the repository.
pub fn read(folder: &str) -> Modules {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(folder).join("src");
    load(&|file| std::fs::read_to_string(root.join(file)).ok())
}

/// A crate of these files and texts.
pub fn made_up(files: &[(&str, &str)]) -> Modules {
    load(&|file| files.iter().find(|(name, _)| Path::new(name) == file).map(|(_, text)| text.to_string()))
}

fn load(read: &dyn Fn(&Path) -> Option<String>) -> Modules {
    let parse = |files: &[PathBuf]| {
        let found = files.iter().find_map(|file| Some((file.display().to_string(), read(file)?)));
        let (file, text) = found.unwrap_or_else(|| panic!("there is none of {files:?}"));
        let parsed = syn::parse_file(&text).unwrap_or_else(|error| panic!("{file}: {error}"));
        (file, parsed)
    };
    let (mut modules, mut waiting) = (Modules::new(), vec![(Segments::new(), parse(&["lib.rs".into()]))]);
    while let Some((path, (file, mut parsed))) = waiting.pop() {
        for item in &mut parsed.items {
            let Item::Mod(module) = item else { continue };
            let path = [&path[..], &[module.ident.to_string()]].concat();
            let stem: PathBuf = path.iter().collect();
            let contents = match module.content.take() {
                Some((_, items)) => (file.clone(), syn::File { shebang: None, attrs: Vec::new(), items }),
                // A file that has its own place in the crate, compiled once more.
                None if module.attrs.iter().any(|attribute| attribute.path().is_ident("path")) => continue,
                None => parse(&[stem.with_extension("rs"), stem.join("mod.rs")]),
            };
            waiting.push((path, contents));
        }
        modules.insert(path, Module { file, tokens: parsed.to_token_stream(), items: parsed.items });
    }
    modules
}

/// Each path in `tokens`, with the name that a `use` of it would bring in. A glob ends in `*`.
pub fn paths(tokens: impl ToTokens) -> Vec<(Segments, String)> {
    let mut found = Vec::new();
    collect(tokens.to_token_stream(), &[], &mut found);
    found
}

fn collect(tokens: TokenStream, prefix: &[String], found: &mut Vec<(Segments, String)>) {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let is = |at: usize, text: &str| match tokens.get(at) {
        None | Some(TokenTree::Group(_)) => false,
        Some(token) => token.to_string() == text,
    };
    let (mut path, mut at) = (prefix.to_vec(), 0);
    while let Some(token) = tokens.get(at) {
        match token {
            TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => {
                collect(group.stream(), &path, found)
            }
            TokenTree::Group(group) => collect(group.stream(), &[], found),
            // A lifetime's name is no path.
            _ if is(at, "'") => at += 1,
            _ if matches!(token, TokenTree::Ident(_)) || (is(at, "*") && !path.is_empty()) => {
                if !is(at, "self") || path.is_empty() {
                    path.push(token.to_string());
                }
                if is(at + 1, ":") && is(at + 2, ":") && !is(at + 3, "<") {
                    at += 3;
                    continue;
                }
                let name = if is(at + 1, "as") { tokens.get(at + 2).map(ToString::to_string) } else { None };
                found.push((path.clone(), name.unwrap_or_else(|| path[path.len() - 1].clone())));
            }
            _ => {}
        }
        (path, at) = (prefix.to_vec(), at + 1);
    }
}

pub fn is_public(visibility: &Visibility) -> bool {
    matches!(visibility, Visibility::Public(_))
}

impl Module {
    /// What it imports, under which name, and whether publicly.
    pub fn uses(&self) -> impl Iterator<Item = (Segments, String, bool)> {
        let uses =
            self.items.iter().filter_map(|item| if let Item::Use(it) = item { Some(it) } else { None });
        uses.flat_map(|it| paths(&it.tree).into_iter().map(|(path, name)| (path, name, is_public(&it.vis))))
    }
}

/// `path` from the crate's root, if it starts with `crate`, `super` or `self` in `module`.
pub fn absolute(module: &[String], path: &[String]) -> Option<Segments> {
    let ups = path.iter().take_while(|segment| *segment == "super").count();
    match path[0].as_str() {
        "crate" => Some(path[1..].to_vec()),
        "self" => Some([module, &path[1..]].concat()),
        "super" => Some([&module[..module.len().checked_sub(ups)?], &path[ups..]].concat()),
        _ => None,
    }
}
