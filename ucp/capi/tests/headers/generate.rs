//! Which header holds what.

use std::fs;
use std::path::Path;

use crate::c;
use crate::source::{self, Definition};

/// One generated header. What only C can say is added from the file of the same name in `macros/`.
pub struct Header {
    pub path: &'static str,
    job: &'static str,
    includes: &'static [&'static str],
    /// Modules of `abi`.
    types: &'static [&'static str],
    /// Files or folders, from the crate's root.
    functions: &'static [&'static str],
}

const EMPTY: Header = Header { path: "", job: "", includes: &[], types: &[], functions: &[] };

pub const HEADERS: &[Header] = &[
    Header { path: "ucs/sys/compiler_def.h", job: "Small macros.", ..EMPTY },
    Header {
        path: "ucs/type/status.h",
        job: "Statuses, and pointers that may be statuses.",
        includes: &["stdint.h", "ucs/sys/compiler_def.h"],
        types: &["status"],
        functions: &["src/status_text.rs"],
    },
    Header { path: "ucs/type/thread_mode.h", job: "Thread modes.", types: &["thread_mode"], ..EMPTY },
    Header {
        path: "ucs/type/cpu_set.h",
        job: "Sets of CPUs.",
        includes: &["string.h"],
        types: &["cpu_set"],
        ..EMPTY
    },
    Header { path: "ucs/memory/memory_type.h", job: "Kinds of memory.", types: &["memory_type"], ..EMPTY },
    Header {
        path: "ucs/config/types.h",
        job: "Log levels, printing flags and socket addresses.",
        includes: &["sys/socket.h", "ucs/sys/compiler_def.h"],
        types: &["base"],
        ..EMPTY
    },
    Header {
        path: "ucm/api/ucm.h",
        job: "Reporting unmapped memory.",
        includes: &["stddef.h", "ucs/type/status.h"],
        types: &["ucm"],
        functions: &["companions/ucm/src/lib.rs"],
    },
    Header { path: "ucp/api/ucp_version.h", job: "The version of the API.", types: &["version"], ..EMPTY },
    Header {
        path: "ucp/api/ucp_def.h",
        job: "The types of the UCP API. In a struct with a field mask, only the fields that it names count.",
        includes: &[
            "stddef.h",
            "stdint.h",
            "ucs/config/types.h",
            "ucs/memory/memory_type.h",
            "ucs/type/cpu_set.h",
            "ucs/type/status.h",
            "ucs/type/thread_mode.h",
        ],
        types: &[
            "handles", "context", "worker", "endpoint", "listener", "memory", "datatype", "request", "am",
            "atomic",
        ],
        ..EMPTY
    },
    Header {
        path: "ucp/api/ucp_compat.h",
        job: "The older calls of the UCP API.",
        includes: &["ucp/api/ucp_def.h"],
        functions: &["src/compat"],
        ..EMPTY
    },
    Header {
        path: "ucp/api/ucp.h",
        job: "The UCP API.",
        includes: &[
            "stdio.h",
            "sys/types.h",
            "ucp/api/ucp_compat.h",
            "ucp/api/ucp_def.h",
            "ucp/api/ucp_version.h",
        ],
        functions: &["src/calls"],
        ..EMPTY
    },
];

impl Header {
    /// What the header declares, in order.
    pub fn definitions(&self) -> Vec<Definition> {
        let types = self.types.iter().flat_map(|name| source::types(name));
        types.chain(self.functions.iter().flat_map(|path| source::functions(path))).collect()
    }

    /// The whole file.
    pub fn text(&self) -> String {
        let name = Path::new(self.path).file_name().unwrap();
        let guard = format!("RUCX_{}", self.path.to_uppercase().replace(['/', '.'], "_"));
        let mut parts = vec![
            format!(
                "/* {}\n * Part of rucx, and generated from its Rust definitions: do not edit. */\n",
                self.job
            ),
            format!("#ifndef {guard}\n#define {guard}\n"),
            self.includes.iter().map(|path| format!("#include <{path}>\n")).collect(),
            "#ifdef __cplusplus\nextern \"C\" {\n#endif\n".to_owned(),
        ];
        parts.extend(self.definitions().iter().map(c::definition));
        parts.extend(fs::read_to_string(source::root().join("tests/headers/macros").join(name)));
        parts.push("#ifdef __cplusplus\n}\n#endif\n\n#endif\n".to_owned());
        parts.retain(|part| !part.is_empty());
        parts.join("\n")
    }
}
