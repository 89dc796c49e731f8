//! Which header holds what.

use std::fs;
use std::path::Path;

use crate::c;
use crate::source::{self, Definition};

/// One generated header. What only C can say is added from the file of the same name in `macros/`.
pub struct Header {
    pub path: &'static str,
    /// The guard of UCX's header of this name, so that only one of the two is ever read.
    guard: &'static str,
    job: &'static str,
    includes: &'static [&'static str],
    /// Modules of `abi`.
    types: &'static [&'static str],
    /// Files or folders, from the crate's root.
    functions: &'static [&'static str],
}

const EMPTY: Header = Header { path: "", guard: "", job: "", includes: &[], types: &[], functions: &[] };

pub const HEADERS: &[Header] = &[
    Header {
        path: "ucs/sys/compiler_def.h",
        guard: "UCS_COMPILER_DEF_H",
        job: "Small macros.",
        includes: &["stddef.h", "stdint.h"],
        ..EMPTY
    },
    Header {
        path: "ucs/type/status.h",
        guard: "UCS_TYPES_STATUS_H_",
        job: "Statuses, and pointers that may be statuses.",
        includes: &["stdint.h", "ucs/sys/compiler_def.h"],
        types: &["status"],
        functions: &["src/status_text.rs"],
    },
    Header {
        path: "ucs/type/thread_mode.h",
        guard: "UCS_TYPE_THREAD_MODE_H",
        job: "Thread modes.",
        types: &["thread_mode"],
        ..EMPTY
    },
    Header {
        path: "ucs/type/cpu_set.h",
        guard: "UCS_TYPE_CPU_SET_H",
        job: "Sets of CPUs.",
        includes: &["string.h"],
        types: &["cpu_set"],
        ..EMPTY
    },
    Header {
        path: "ucs/memory/memory_type.h",
        guard: "UCS_MEMORY_TYPE_H_",
        job: "Kinds of memory.",
        includes: &["stdint.h", "ucs/sys/compiler_def.h"],
        types: &["memory_type", "sys_device"],
        ..EMPTY
    },
    Header {
        path: "ucs/config/types.h",
        guard: "UCS_CONFIG_TYPES_H",
        job: "Log levels, values of options, printing flags and socket addresses.",
        includes: &["sys/socket.h", "ucs/sys/compiler_def.h"],
        types: &["base"],
        ..EMPTY
    },
    Header {
        path: "ucs/memory/memtype_cache.h",
        guard: "UCS_MEMTYPE_CACHE_H_",
        job: "The cache of memory types, which is always off.",
        includes: &["ucs/memory/memory_type.h", "ucs/type/status.h"],
        types: &["memtype_cache"],
        functions: &["companions/ucs/src/memtype_cache.rs"],
    },
    Header {
        path: "ucs/debug/log_def.h",
        guard: "UCS_LOG_DEF_H_",
        job: "Logging, and handlers of log messages.",
        includes: &["stdarg.h", "ucs/config/types.h"],
        types: &["log"],
        functions: &["companions/ucs/src/log.rs"],
    },
    Header {
        path: "uct/api/uct.h",
        guard: "UCT_H_",
        job: "Listing transports and devices, which is all of the UCT API that rucx offers.",
        includes: &["ucs/memory/memory_type.h", "ucs/type/status.h"],
        types: &["resources"],
        functions: &["companions/uct/src/query.rs"],
    },
    Header {
        path: "ucm/api/ucm.h",
        guard: "UCM_H_",
        job: "Reporting unmapped memory.",
        includes: &["stddef.h", "ucs/type/status.h"],
        types: &["ucm"],
        functions: &["companions/ucm/src/lib.rs"],
    },
    Header {
        path: "ucp/api/ucp_version.h",
        guard: "UCP_VERSION_H_",
        job: "The version of the API.",
        types: &["version"],
        ..EMPTY
    },
    Header {
        path: "ucp/api/ucp_def.h",
        guard: "UCP_DEF_H_",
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
        guard: "UCP_COMPAT_H_",
        job: "The older calls of the UCP API.",
        includes: &["ucp/api/ucp_def.h"],
        functions: &["src/compat"],
        ..EMPTY
    },
    Header {
        path: "ucp/api/ucp.h",
        guard: "UCP_H_",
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
        let guard = self.guard;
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
