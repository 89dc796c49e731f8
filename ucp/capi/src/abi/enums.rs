//! The macro that declares enumerations.

/// Declares C enumerations as an integer type and constants, because C may pass any value.
///
/// One whose name ends in `_t` is a C type, and its `repr` has that type's size. Any other only
/// groups constants, and its `repr` is the type of the field that holds them.
macro_rules! c_enums {
    ($(
        $(#[doc = $doc:literal])* #[repr($repr:ty)]
        enum $name:ident { $($(#[doc = $item_doc:literal])* $item:ident = $value:expr),* $(,)? }
    )*) => {$(
        $(#[doc = $doc])*
        pub type $name = $repr;
        $($(#[doc = $item_doc])* pub const $item: $repr = $value;)*
    )*};
}
