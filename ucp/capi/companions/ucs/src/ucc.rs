//! What UCC imports from UCX's internals, so that an Open MPI that is linked to it can load.
//!
//! UCC is off unless asked for, and cannot run here: its first step, reading its settings, is refused.

use std::ffi::c_char;
use std::ptr;

const UCS_ERR_UNSUPPORTED: i8 = -22;

/// Defines calls that read no argument, which the C calling convention lets them leave undeclared.
macro_rules! calls {
    ($($type:ty = $answer:expr => $($name:ident)*;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            $answer
        }
    )*)*};
}

calls! {
    i8 = UCS_ERR_UNSUPPORTED =>
        ucs_config_clone_allow_list ucs_config_clone_array ucs_config_clone_int ucs_config_clone_log_comp
        ucs_config_clone_string ucs_config_clone_table ucs_config_clone_uint ucs_config_clone_ulong
        ucs_config_parser_fill_opts ucs_config_parser_set_value ucs_mpool_hugetlb_malloc ucs_mpool_init
        ucs_profile_init ucs_str_to_memunits;
    // Null, nothing parsed or printed, or no answer at all.
    usize = 0 =>
        ucs_config_doc_nop ucs_config_help_allow_list ucs_config_help_array ucs_config_help_bitmap
        ucs_config_help_enum ucs_config_help_generic ucs_config_help_table ucs_config_parser_print_opts
        ucs_config_parser_release_opts ucs_config_release_allow_list ucs_config_release_array
        ucs_config_release_nop ucs_config_release_string ucs_config_release_table
        ucs_config_sprintf_allow_list ucs_config_sprintf_array ucs_config_sprintf_bitmap
        ucs_config_sprintf_bool ucs_config_sprintf_enum ucs_config_sprintf_memunits
        ucs_config_sprintf_string ucs_config_sprintf_uint ucs_config_sprintf_ulong
        ucs_config_sprintf_ulunits ucs_config_sscanf_allow_list ucs_config_sscanf_array
        ucs_config_sscanf_bitmap ucs_config_sscanf_bool ucs_config_sscanf_enum ucs_config_sscanf_memunits
        ucs_config_sscanf_string ucs_config_sscanf_table ucs_config_sscanf_uint ucs_config_sscanf_ulong
        ucs_config_sscanf_ulunits ucs_get_system_id ucs_memunits_range_str ucs_memunits_to_str
        ucs_mpool_cleanup ucs_mpool_get ucs_mpool_hugetlb_free ucs_mpool_params_reset ucs_mpool_put
        ucs_profile_cleanup ucs_recursive_spinlock_destroy ucs_spinlock_destroy ucs_strncpy_safe;
}

/// A C table of `N` strings, empty or null.
#[repr(transparent)]
struct Names<const N: usize>([*const c_char; N]);

// SAFETY: nothing writes the table or its strings.
unsafe impl<const N: usize> Sync for Names<N> {}

#[unsafe(export_name = "ucs_log_level_names")]
static LOG_LEVELS: Names<14> = Names([c"".as_ptr(); 14]);

#[unsafe(export_name = "ucs_profile_mode_names")]
static PROFILE_MODES: Names<3> = Names([c"".as_ptr(), c"".as_ptr(), ptr::null()]);

#[unsafe(export_name = "ucs_config_array_string")]
static STRING_ARRAY_PARSER: [usize; 8] = [0; 8];

#[unsafe(export_name = "void_class")]
static ROOT_CLASS: [usize; 5] = [0; 5];
