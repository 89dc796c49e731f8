//! The headers under `include/` say what the Rust definitions say, and both agree with UCX's own headers.
//!
//! After changing a definition, run these tests with `RUCX_WRITE_HEADERS=1` to write the headers anew.

mod c;
mod generate;
mod source;

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use generate::HEADERS;
use source::Definition;
use syn::ext::IdentExt;

const INCLUDES: &str = "#include <ucp/api/ucp.h>\n#include <ucm/api/ucm.h>\n#include <uct/api/uct.h>\n\
    #include <ucs/debug/log_def.h>\n#include <ucs/memory/memtype_cache.h>\n";

fn ours() -> PathBuf {
    source::root().join("include")
}

fn theirs() -> PathBuf {
    let prefix = env::var_os("RUCX_UCX_PREFIX")
        .expect("set RUCX_UCX_PREFIX to where UCX 1.22 is installed, as contrib/test does");
    let include = Path::new(&prefix).join("include");
    assert!(include.join("ucp/api/ucp.h").exists(), "RUCX_UCX_PREFIX has no include/ucp/api/ucp.h");
    include
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Compiles `text`, as the file `name`, against the headers in `include`. Returns the output file.
fn compile(name: &str, text: &str, include: &Path, flags: &[&str]) -> PathBuf {
    let source = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let product = source.with_extension("out");
    fs::write(&source, text).unwrap();
    output(Command::new("cc").args(flags).arg("-I").arg(include).arg(&source).arg("-o").arg(&product));
    product
}

#[test]
fn the_headers_are_current() {
    for header in HEADERS {
        let (path, text) = (ours().join(header.path), header.text());
        if env::var_os("RUCX_WRITE_HEADERS").is_some() {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, &text).unwrap();
        }
        let current = fs::read_to_string(&path).is_ok_and(|found| found == text);
        assert!(current, "{} is out of date: run this test with RUCX_WRITE_HEADERS=1", header.path);
    }
}

#[test]
fn each_header_compiles_alone_as_c_and_as_cpp() {
    for header in HEADERS {
        let text = format!("#include <{0}>\n#include <{0}>\nint main(void) {{ return 0; }}\n", header.path);
        for (name, standard) in [("alone.c", "-std=c99"), ("alone.cpp", "-std=c++11")] {
            let flags = [standard, "-fsyntax-only", "-Wall", "-Wextra", "-pedantic", "-Werror"];
            compile(name, &text, &ours(), &flags);
        }
    }
}

#[test]
fn every_size_offset_constant_and_macro_is_the_same_as_in_ucx() {
    let mut facts: Vec<String> = include_str!("macros.txt").lines().map(str::to_owned).collect();
    let mut program = format!("{INCLUDES}#include <stddef.h>\n");
    for definition in HEADERS.iter().flat_map(|header| header.definitions()) {
        match definition {
            Definition::Constant(constant) => facts.push(constant.ident.to_string()),
            Definition::Enum(group) => {
                facts.extend(group.variants.iter().map(|item| item.ident.to_string()));
                if let (name, Some(repr)) = (&group.ident, c::enum_type(&group)) {
                    writeln!(program, "_Static_assert(sizeof({name}) == sizeof({repr}), \"{name}\");")
                        .unwrap();
                }
            }
            Definition::Struct(record) => {
                let name = &record.ident;
                facts.extend([format!("sizeof({name})"), format!("_Alignof({name})")]);
                for field in
                    record.fields.iter().filter_map(|field| field.ident.as_ref().map(IdentExt::unraw))
                {
                    facts.extend([
                        format!("offsetof({name}, {field})"),
                        format!("sizeof((({name}*)0)->{field})"),
                    ]);
                }
            }
            Definition::Alias(alias) if !c::is_opaque(&alias.ty) => {
                facts.push(format!("sizeof({})", alias.ident))
            }
            // UCX leaves its unions unnamed; the structs that hold them cover their size.
            Definition::Alias(_) | Definition::Union(_) | Definition::Function(_) => {}
        }
    }
    program += "int main(void) {\nucs_cpu_set_t cpus;\nUCS_CPU_ZERO(&cpus);\nUCS_CPU_SET(70, &cpus);\n";
    program += "UCS_CPU_SET(3, &cpus);\nUCS_CPU_SET(5000, &cpus);\nUCS_CPU_CLR(3, &cpus);\n";
    for fact in &facts {
        writeln!(program, "printf(\"%s = %lld\\n\", \"{fact}\", (long long)({fact}));").unwrap();
    }
    program += "}\n";

    let [ours, theirs] = [ours(), theirs()]
        .map(|include| output(&mut Command::new(compile("facts.c", &program, &include, &[]))));
    assert!(facts.len() > 600 && ours.lines().count() == facts.len(), "only {} facts", facts.len());
    let differing: Vec<_> =
        ours.lines().zip(theirs.lines()).filter(|(ours, theirs)| ours != theirs).collect();
    assert!(differing.is_empty(), "ours, then UCX's: {differing:#?}");
}

#[test]
fn every_prototype_and_callback_type_is_the_same_as_in_ucx() {
    // C lets a function or typedef be declared again only with the same type.
    let mut program = INCLUDES.to_owned();
    for definition in HEADERS.iter().flat_map(|header| header.definitions()) {
        if matches!(definition, Definition::Function(_) | Definition::Alias(_)) {
            program += &c::definition(&definition);
        }
    }
    assert!(program.contains("ucp_tag_send_nbx("));
    compile("prototypes.c", &program, &theirs(), &["-std=gnu11", "-fsyntax-only", "-Werror"]);
}

#[test]
fn no_name_of_ucxs_ucp_headers_is_missing() {
    let [ours, theirs] = [ours(), theirs()].map(|include| {
        let text = compile("names.c", "#include <ucp/api/ucp.h>\n", &include, &["-E", "-P", "-dD"]);
        let text = fs::read_to_string(text).unwrap();
        let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
        let names = words.filter(|word| word.to_lowercase().starts_with("ucp_") && !word.ends_with("_H_"));
        names.map(str::to_owned).collect::<BTreeSet<_>>()
    });
    assert!(theirs.contains("ucp_tag_send_nbx"));
    // Handles of GPU memory lists, and the tag of a type that clients know as `ucp_wakeup_event_t`.
    let left_out = |name: &&String| name.starts_with("ucp_device_") || *name == "ucp_wakeup_event_types";
    let missing: Vec<_> = theirs.difference(&ours).filter(|name| !left_out(name)).collect();
    assert!(missing.is_empty(), "{missing:#?}");
}

/// The headers under `folder` of `include`, as a program names them.
fn headers_in(include: &Path, folder: &Path) -> Vec<PathBuf> {
    let paths =
        fs::read_dir(include.join(folder)).unwrap().map(|entry| folder.join(entry.unwrap().file_name()));
    paths
        .flat_map(|path| if include.join(&path).is_dir() { headers_in(include, &path) } else { vec![path] })
        .collect()
}

/// A program that finds our headers first gets from the other installation those that we do not have.
#[test]
fn the_service_headers_of_an_installed_ucx_compile_before_and_after_ours() {
    let compiles = |text: &str, folders: &[&Path]| {
        let source = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mixed.c");
        fs::write(&source, text).unwrap();
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-Wall", "-Werror"]).arg(source);
        let output = compiler.args(folders.iter().flat_map(|it| [Path::new("-I"), it])).output().unwrap();
        if output.status.success() {
            Ok(())
        } else {
            Err(String::from_utf8_lossy(&output.stderr).into_owned())
        }
    };
    // Debian's is UCX 1.13.
    for installed in [theirs(), "/usr/include".into()] {
        let mut compiled = 0;
        for header in headers_in(&installed, Path::new("ucs")) {
            let line = format!("#include <{}>\n", header.display());
            for text in [format!("{INCLUDES}{line}"), format!("{line}{INCLUDES}")] {
                match compiles(&text, &[&ours(), &installed]) {
                    Ok(()) => compiled += 1,
                    // Some are for another architecture, or need others first.
                    Err(errors) => assert!(compiles(&text, &[&installed]).is_err(), "{text}{errors}"),
                }
            }
        }
        assert!(compiled > 80, "{compiled}");
    }
}
