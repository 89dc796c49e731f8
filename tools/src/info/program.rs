//! What is fixed when the program is built: `-v`, `-b` and `-y`.

use serde_json::Value;

use super::section::Section;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The release of UCX whose API rucx offers, which `ucp_get_version` gives too.
const API_VERSION: &str = "1.22.0";
/// The flags of UCX's `configure` that stand for what this build has.
const FLAGS: &str = if cfg!(feature = "ib") {
    "--enable-mt --enable-cma --with-cuda --with-verbs"
} else {
    "--enable-mt --enable-cma --with-cuda"
};

/// Scripts test UCX's lines for the features that they need, so those give UCX's number and nothing after it.
pub fn version() -> Section {
    let path = std::env::current_exe().unwrap_or_default().display().to_string();
    Section::default()
        .comment(format_args!("Library version: {API_VERSION}"))
        .comment(format_args!("Library path: {path}"))
        .comment(format_args!("API headers version: {API_VERSION}"))
        .comment(format_args!("Configured with: {FLAGS}"))
        .comment(format_args!("Implemented by rucx {VERSION}"))
        .value("library", "rucx")
        .value("version", VERSION)
        .value("api_version", API_VERSION)
        .value("path", path)
}

/// As C macros, which is how UCX shows its own.
pub fn build() -> Section {
    let settings: [(&str, Value); 11] = [
        ("package_name", "rucx".into()),
        ("package_version", VERSION.into()),
        ("target_arch", std::env::consts::ARCH.into()),
        ("have_cuda", 1.into()),
        ("have_ib", u8::from(cfg!(feature = "ib")).into()),
        ("have_tl_rc", u8::from(cfg!(feature = "ib")).into()),
        ("have_tl_ud", u8::from(cfg!(feature = "ib")).into()),
        ("enable_mt", 1.into()),
        ("ucx_configure_flags", FLAGS.into()),
        ("enable_assert", u8::from(cfg!(debug_assertions)).into()),
        ("minimum_rust_version", env!("CARGO_PKG_RUST_VERSION").into()),
    ];
    settings.into_iter().fold(Section::default(), |mut section, (name, value)| {
        section.lines.push(format!("#define {:25} {value}", name.to_uppercase()));
        section.value(name, value)
    })
}

pub fn types() -> Section {
    macro_rules! sizes {
        ($($type:ty),*) => { [$((stringify!($type), size_of::<$type>())),*] };
    }
    let sizes = sizes![
        ucs::Status,
        ucs::Error,
        ucs::mem::Span,
        uct::Event<'_>,
        uct::Key,
        uct::Registration,
        ucp::Config,
        ucp::Region,
        ucp::RemoteKey,
        ucp::raw::Engine,
        ucp::raw::Completion,
        ucp::raw::Notice
    ];
    sizes.into_iter().fold(Section::titled("Sizes of types, in bytes"), |section, (name, size)| {
        let name = name.trim_end_matches("<'_>");
        section.fact(name, name, size)
    })
}
