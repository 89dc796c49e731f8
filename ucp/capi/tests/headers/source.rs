//! Reads what C can see out of the crate's Rust files.

use std::fs;
use std::path::Path;

use syn::{Item, ItemConst, ItemEnum, ItemFn, ItemStruct, ItemType, ItemUnion};

/// One thing that a header declares.
pub enum Definition {
    Constant(ItemConst),
    Enum(ItemEnum),
    Alias(ItemType),
    Struct(ItemStruct),
    Union(ItemUnion),
    Function(ItemFn),
}

/// The crate's folder.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn items(path: &Path) -> Vec<Item> {
    let text = fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    syn::parse_file(&text).unwrap().items
}

/// The types and constants of the module `abi::name`, in order.
pub fn types(name: &str) -> Vec<Definition> {
    let mut found = Vec::new();
    for item in items(&root().join(format!("src/abi/{name}.rs"))) {
        match item {
            Item::Const(constant) => found.push(Definition::Constant(constant)),
            Item::Type(alias) => found.push(Definition::Alias(alias)),
            Item::Struct(record) => found.push(Definition::Struct(record)),
            Item::Union(record) => found.push(Definition::Union(record)),
            Item::Macro(call) if call.mac.path.is_ident("c_enums") => {
                for group in call.mac.parse_body::<syn::File>().unwrap().items {
                    let Item::Enum(group) = group else { panic!("c_enums! takes only enums") };
                    found.push(Definition::Enum(group));
                }
            }
            _ => {}
        }
    }
    found
}

/// The exported functions of the file at `path`, or of the files directly in that folder.
pub fn functions(path: &str) -> Vec<Definition> {
    let path = root().join(path);
    let mut files = match fs::read_dir(&path) {
        Ok(entries) => entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_file()).collect(),
        Err(_) => vec![path],
    };
    files.sort();
    let exported = |item| match item {
        Item::Fn(function)
            if function.sig.abi.is_some() && matches!(function.vis, syn::Visibility::Public(_)) =>
        {
            Some(Definition::Function(function))
        }
        _ => None,
    };
    files.iter().flat_map(|file| items(file)).filter_map(exported).collect()
}
