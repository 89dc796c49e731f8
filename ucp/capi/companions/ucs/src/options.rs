//! The process-wide options, of which a client's logging macros read the level.

use std::env;
use std::ffi::CStr;

use crate::abi::*;
use crate::names::ucs_log_level_names;

/// A program may hold a copy of this, so it is as large as UCX's.
#[repr(C)]
struct GlobalOptions {
    log_component: ucs_log_component_config_t,
    rest: [u64; 52],
}

#[unsafe(no_mangle)]
static mut ucs_global_opts: GlobalOptions = GlobalOptions {
    log_component: ucs_log_component_config_t {
        log_level: UCS_LOG_LEVEL_WARN,
        name: [b'U' as _, b'C' as _, b'X' as _, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
        file_filter: c"*".as_ptr(),
    },
    rest: [0; _],
};

/// The other options that UCX lets a running program set. They tune parts of UCX that rucx does not have.
const WITHOUT_EFFECT: &str = "LOG_FILE_FILTER LOG_BUFFER LOG_DATA_SIZE LOG_PRINT_ENABLE LOG_LEVEL_TRIGGER \
    HANDLE_ERRORS ERROR_MAIL_TO ERROR_MAIL_FOOTER GDB_COMMAND DEBUG_SIGNO WARN_UNUSED_ENV_VARS MEMTYPE_CACHE \
    ASYNC_MAX_EVENTS ASYNC_SIGNO MEMTRACK_LIMIT RCACHE_CHECK_PFN MODULE_DIR MODULE_LOG_LEVEL MODULES PLUGIN_PATH \
    TOPO_PRIO DISTANCE_LAT DISTANCE_BW";

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn read_level() {
        // libucp reports a bad value, when it reads the same variable.
        set_level(&env::var("UCX_LOG_LEVEL").unwrap_or_default());
    }
    read_level
};

fn set_level(name: &str) -> ucs_status_t {
    let Some(level) = (0..UCS_LOG_LEVEL_LAST).find(|level| ucs_log_level_names[*level as usize].is(name))
    else {
        return UCS_ERR_INVALID_PARAM;
    };
    // SAFETY: no reference to the options is ever made, and a client sets them from one thread at a time.
    unsafe { (&raw mut ucs_global_opts.log_component.log_level).write(level) };
    UCS_OK
}

/// Sets the option `UCX_name`. `LOG_LEVEL` governs the client's own messages; rucx's follow each context's settings.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_global_opts_set_value(name: *const c_char, value: *const c_char) -> ucs_status_t {
    // SAFETY: the client passes two strings that end in a zero.
    let [name, value] = [name, value].map(|text| unsafe { CStr::from_ptr(text) }.to_string_lossy());
    match &*name {
        "LOG_LEVEL" => set_level(&value),
        name if WITHOUT_EFFECT.split(' ').any(|known| known == name) => UCS_OK,
        _ => UCS_ERR_NO_ELEM,
    }
}
