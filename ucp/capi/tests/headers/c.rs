//! Spells Rust definitions in C.

use quote::ToTokens;
use syn::{Attribute, Expr, Field, FnArg, GenericArgument, ItemEnum, Lit, PathArguments, ReturnType, Type};

use crate::source::Definition;

const WIDTH: usize = 110;

fn text(tokens: impl ToTokens) -> String {
    tokens.to_token_stream().to_string().replace("- ", "-").replace("r#", "")
}

/// The doc comment up to its first heading.
fn comment(attributes: &[Attribute], indent: &str) -> String {
    let line = |attribute: &Attribute| match &attribute.meta.require_name_value().ok()?.value {
        Expr::Lit(syn::ExprLit { lit: Lit::Str(line), .. }) => Some(line.value()),
        _ => None,
    };
    let lines: Vec<_> =
        attributes.iter().filter_map(line).take_while(|line| !line.starts_with(" #")).collect();
    match lines.join("\n").trim_end() {
        "" => String::new(),
        body => format!("{indent}/*{} */\n", body.replace('\n', &format!("\n{indent} *"))),
    }
}

fn named(rust: &str) -> String {
    let c = match rust {
        "c_void" => "void",
        "c_char" => "char",
        "c_int" => "int",
        "c_uint" => "unsigned",
        "c_ulong" => "unsigned long",
        "f64" => "double",
        "i8" => "int8_t",
        "isize" => "ssize_t",
        "usize" => "size_t",
        "u8" | "u16" | "u32" | "u64" => return format!("uint{}_t", &rust[1..]),
        _ if ["FILE", "va_list"].contains(&rust) || rust.ends_with("_t") || rust.ends_with("_h") => rust,
        _ => return format!("struct {rust}"),
    };
    c.to_owned()
}

/// Whether `ty` is a struct that C knows only by name.
pub fn is_opaque(ty: &Type) -> bool {
    declare(ty, "", false).starts_with("struct ") && !matches!(ty, Type::Ptr(_))
}

/// Declares `name` as a `ty`.
fn declare(ty: &Type, name: &str, constant: bool) -> String {
    let qualifier = if constant { "const " } else { "" };
    match ty {
        Type::Ptr(pointer) => {
            declare(&pointer.elem, &format!("*{qualifier}{name}"), pointer.const_token.is_some())
        }
        Type::Array(array) => declare(&array.elem, &format!("{name}[{}]", text(&array.len)), constant),
        Type::BareFn(function) => {
            let parameters = function.inputs.iter().map(|input| {
                declare(&input.ty, &text(&input.name.as_ref().expect("a named parameter").0), false)
            });
            signature(&format!("(*{name})"), parameters.collect(), &function.output)
        }
        Type::Path(path) => {
            let last = path.path.segments.last().unwrap();
            match &last.arguments {
                // An `Option` of a function is a pointer that may be null.
                PathArguments::AngleBracketed(option) => match &option.args[0] {
                    GenericArgument::Type(function) => declare(function, name, constant),
                    other => panic!("C has no {}", text(other)),
                },
                _ => format!("{qualifier}{} {name}", named(&text(&last.ident))),
            }
        }
        other => panic!("C has no {}", text(other)),
    }
}

fn signature(name: &str, parameters: Vec<String>, output: &ReturnType) -> String {
    let head = match output {
        ReturnType::Default => format!("void {name}("),
        ReturnType::Type(_, ty) => declare(ty, &format!("{name}("), false),
    };
    let list = if parameters.is_empty() { "void".to_owned() } else { parameters.join(", ") };
    if head.len() + list.len() + "typedef );".len() <= WIDTH {
        format!("{head}{list})")
    } else {
        format!("{head}\n        {})", parameters.join(",\n        "))
    }
}

/// The C integer type that Rust uses for `group`, if `group` is a type in C and not just constants.
pub fn enum_type(group: &ItemEnum) -> Option<String> {
    let repr = group.attrs.iter().find(|attribute| attribute.path().is_ident("repr"))?;
    text(&group.ident).ends_with("_t").then(|| named(&text(repr.parse_args::<syn::Ident>().unwrap())))
}

fn enumeration(group: &ItemEnum) -> String {
    let items = group.variants.iter().map(|item| {
        let value = text(&item.discriminant.as_ref().expect("a value").1);
        format!("{}    {} = {value}", comment(&item.attrs, "    "), item.ident)
    });
    let (name, body) = (text(&group.ident), items.collect::<Vec<_>>().join(",\n"));
    let packed =
        if enum_type(group).is_some_and(|repr| repr == "int8_t") { " __attribute__((packed))" } else { "" };
    // UCX makes one typedef that does not end in `_t`.
    match name.strip_suffix("_t").or((name == "ucp_req_attr_field").then_some(&name)) {
        Some(tag) => format!("typedef enum {tag} {{\n{body}\n}}{packed} {name};\n"),
        None => format!("enum {name} {{\n{body}\n}};\n"),
    }
}

fn record<'a>(
    kind: &str,
    name: String,
    attributes: &[Attribute],
    fields: impl Iterator<Item = &'a Field>,
) -> String {
    assert!(attributes.iter().any(|attribute| text(attribute) == "# [repr (C)]"), "{name} is not repr(C)");
    let field = |field: &Field| {
        format!("{}    {};\n", comment(&field.attrs, "    "), declare(&field.ty, &text(&field.ident), false))
    };
    let (tag, body) = (name.trim_end_matches("_t"), fields.map(field).collect::<String>());
    format!("{}typedef {kind} {tag} {{\n{body}}} {name};\n", comment(attributes, ""))
}

/// The definition with its comment.
pub fn definition(definition: &Definition) -> String {
    match definition {
        Definition::Constant(it) => {
            format!("{}#define {} {}\n", comment(&it.attrs, ""), it.ident, text(&it.expr))
        }
        Definition::Enum(it) => comment(&it.attrs, "") + &enumeration(it),
        Definition::Alias(it) => {
            format!("{}typedef {};\n", comment(&it.attrs, ""), declare(&it.ty, &text(&it.ident), false))
        }
        Definition::Struct(it) => record("struct", text(&it.ident), &it.attrs, it.fields.iter()),
        Definition::Union(it) => record("union", text(&it.ident), &it.attrs, it.fields.named.iter()),
        Definition::Function(it) => {
            let parameters = it.sig.inputs.iter().map(|input| match input {
                FnArg::Typed(input) => declare(&input.ty, text(&input.pat).trim_start_matches('_'), false),
                FnArg::Receiver(_) => panic!("C has no methods"),
            });
            let prototype = signature(&text(&it.sig.ident), parameters.collect(), &it.sig.output);
            format!("{}{prototype};\n", comment(&it.attrs, ""))
        }
    }
}
