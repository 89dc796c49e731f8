//! The library's version, and making, querying and ending a context.

use std::fmt::Write as _;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ucp::Features;

use crate::abi::*;
use crate::boundary::{create, entity_name, field, fill, guard, print, text};
use crate::context::Context;
use crate::request::{ClientArea, Request};

/// Gives the version of UCX whose API this is.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_get_version(
    major_version: *mut c_uint,
    minor_version: *mut c_uint,
    release_number: *mut c_uint,
) {
    (*major_version, *minor_version, *release_number) = (UCP_API_MAJOR, UCP_API_MINOR, 0);
}

/// The same, as text.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ucp_get_version_string() -> *const c_char {
    c"1.22.0".as_ptr()
}

/// Says what the library can do.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_lib_query(attr: *mut ucp_lib_attr_t) -> ucs_status_t {
    fill!(attr.max_thread_level if UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL => UCS_THREAD_MODE_MULTI);
    UCS_OK
}

/// Makes a context, with the process's settings if `config` is null. Call it through `ucp_init`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_init_version(
    api_major_version: c_uint,
    api_minor_version: c_uint,
    params: *const ucp_params_t,
    config: *const ucp_config_t,
    context_p: *mut ucp_context_h,
) -> ucs_status_t {
    static MADE: AtomicUsize = AtomicUsize::new(0);
    create("ucp_init", || {
        let config =
            config.as_ref().map_or_else(|| super::config::read(None, None), |config| Ok(config.clone()))?;
        ucs::log::init(config.log_level);
        if (api_major_version, api_minor_version) > (UCP_API_MAJOR, UCP_API_MINOR) {
            ucs::warn!(
                "this program was built for UCX {api_major_version}.{api_minor_version}, \
                 but rucx offers the API of {UCP_API_MAJOR}.{UCP_API_MINOR}"
            );
        }
        let features = field!(params.features if UCP_PARAM_FIELD_FEATURES).unwrap_or(0);
        let inner = ucp::Context::builder()
            .config(config)
            .features(if features & UCP_FEATURE_WAKEUP != 0 { Features::WAKEUP } else { Features::empty() })
            .expected_endpoints(
                field!(params.estimated_num_eps if UCP_PARAM_FIELD_ESTIMATED_NUM_EPS).unwrap_or(0),
            )
            .build()?;
        let client_area = ClientArea {
            size: field!(params.request_size if UCP_PARAM_FIELD_REQUEST_SIZE).unwrap_or(0),
            init: field!(params.request_init if UCP_PARAM_FIELD_REQUEST_INIT).flatten(),
            cleanup: field!(params.request_cleanup if UCP_PARAM_FIELD_REQUEST_CLEANUP).flatten(),
        };
        let name = match field!(params.name if UCP_PARAM_FIELD_NAME).and_then(|name| text(name)) {
            Some(name) => name.into_owned(),
            None => format!("context {}", MADE.fetch_add(1, Ordering::Relaxed)),
        };
        let context = Context { inner, name, features, client_area, names: Default::default() };
        *context_p = Arc::into_raw(Arc::new(context)).cast_mut().cast();
        Ok(())
    })
}

/// Ends a context. Its devices close once its workers and mappings are gone too.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_cleanup(context: ucp_context_h) {
    guard(|| drop(Arc::from_raw(context.cast::<Context>())))
}

/// Says what a context is like.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_context_query(
    context: ucp_context_h,
    attr: *mut ucp_context_attr_t,
) -> ucs_status_t {
    fill!(attr.request_size if UCP_ATTR_FIELD_REQUEST_SIZE => size_of::<Request>());
    fill!(attr.thread_mode if UCP_ATTR_FIELD_THREAD_MODE => UCS_THREAD_MODE_MULTI);
    fill!(attr.memory_types if UCP_ATTR_FIELD_MEMORY_TYPES =>
        Context::of(context).inner.memory_types().iter().map(|&it| 1 << it as u8).sum());
    fill!(attr.name if UCP_ATTR_FIELD_NAME => entity_name(&Context::of(context).name));
    fill!(attr.device_counter_size if UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE => size_of::<u64>());
    UCS_OK
}

/// Lists a context's memory domains, and its transports with their devices.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_context_print_info(context: ucp_context_h, stream: *mut FILE) {
    guard(|| {
        let context = &Context::of(context).inner;
        let mut out = format!("#\n# UCP context of rucx {}\n#\n", env!("CARGO_PKG_VERSION"));
        for (index, (name, _)) in context.domains().iter().enumerate() {
            let _ = writeln!(out, "#            md {index:<2} :  {name}");
        }
        out += "#\n";
        let mut devices = Vec::new();
        for (index, (md, resource)) in context.resources().into_iter().enumerate() {
            let dev = devices.iter().position(|device| *device == resource.device).unwrap_or_else(|| {
                devices.push(resource.device.clone());
                devices.len() - 1
            });
            // Open MPI and UCXX parse these lines.
            let (transport, device) = (resource.transport, resource.device);
            let _ = writeln!(
                out,
                "#      resource {index:<2} :  md {md:<2} dev {dev:<2} flags -- {transport}/{device}"
            );
        }
        print(stream, &(out + "#\n"));
    })
}
