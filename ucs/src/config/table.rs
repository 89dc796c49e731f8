//! A struct whose fields can also be set and listed by name.
//!
//! A failed `set` leaves the option as it was.

use super::{Value, names};
use crate::{Error, Result, Status};

/// One option, as text.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The variable's name, without `UCX_`.
    pub name: &'static str,
    /// What it does.
    pub help: String,
    /// What it takes.
    pub syntax: String,
    /// Its value when nothing sets it, printed as `value` would be.
    pub default: String,
    /// Its value now.
    pub value: String,
}

/// A set of options. [`options!`](crate::options) implements it.
pub trait Table {
    /// Every option, those of nested tables included, in the order of declaration.
    fn entries(&self) -> Vec<Entry>;

    /// Sets the option with exactly this name, and says whether there is one. The error is its syntax.
    #[doc(hidden)]
    fn assign(&mut self, name: &str, text: &str) -> Result<bool, String>;

    /// The value that is nearest to `text`, which the option with exactly this name cannot have.
    #[doc(hidden)]
    fn nearest(&self, name: &str, text: &str) -> Option<String>;

    /// Sets an option from text. The name's letter case and a leading `UCX_` do not matter.
    ///
    /// # Errors
    /// [`Status::InvalidParam`] for a bad value, and [`Status::NoElement`] for an unknown name.
    #[doc(alias = "ucp_config_modify")]
    fn set(&mut self, name: &str, text: &str) -> Result<()> {
        let name = name.trim().to_ascii_uppercase();
        let name = name.strip_prefix("UCX_").unwrap_or(&name);
        match self.assign(name, text) {
            Ok(true) => Ok(()),
            Ok(false) => {
                let nearest = names::nearest(name, &self.entries());
                let hint = nearest.map(|name| format!("; did you mean UCX_{name}?")).unwrap_or_default();
                Err(Error::new(Status::NoElement, format!("UCX_{name} is not an option of rucx{hint}")))
            }
            Err(syntax) => Err(bad_value(&format!("UCX_{name}"), text, &syntax)),
        }
    }
}

pub(super) fn bad_value(variable: &str, text: &str, syntax: &str) -> Error {
    Error::new(Status::InvalidParam, format!("{variable} cannot be {text:?}: it takes {syntax}"))
}

/// The value of a declared default.
pub fn default<T: Value>(name: &str, text: &str) -> T {
    T::parse(text).unwrap_or_else(|| panic!("the default of {name}, {text:?}, is not {}", T::syntax()))
}

/// Sets one field.
pub fn assign<T: Value>(field: &mut T, text: &str) -> Result<bool, String> {
    *field = T::parse(text.trim()).ok_or_else(T::syntax)?;
    Ok(true)
}

/// Prints what `read` makes of `text`, for one field.
pub fn nearest<T: Value>(_: &T, text: &str, read: fn(&str) -> Option<T>) -> Option<String> {
    read(text).map(|value| value.print())
}

/// Describes one field, whose doc comment is `lines`.
pub fn entry<T: Value>(field: &T, name: &'static str, default_text: &str, lines: &[&str]) -> Entry {
    let lines: Vec<_> = lines.iter().map(|line| line.strip_prefix(' ').unwrap_or(line)).collect();
    Entry {
        name,
        help: lines.join("\n"),
        syntax: T::syntax(),
        default: default::<T>(name, default_text).print(),
        value: field.print(),
    }
}

/// Declares a [`Table`](crate::config::Table): a `#[non_exhaustive]` struct that is `Clone`, `Debug`
/// and `Default`.
///
/// A field with `= ("NAME", "default")` is the option `UCX_NAME`, and its doc comment is the help. Its
/// type is a [`Value`](crate::config::Value). A field without is a nested table. Either may have a `#[cfg]`.
/// After the default may come a function that stands in for [`Value::nearest`](crate::config::Value::nearest).
///
/// ```
/// use std::time::Duration;
/// use ucs::config::{Auto, Size, Table};
///
/// ucs::options! {
///     /// How sockets behave.
///     pub struct Sockets {
///         /// How long a peer may stay silent.
///         pub timeout: Duration = ("TCP_TIMEOUT", "30s"),
///     }
/// }
///
/// ucs::options! {
///     /// Everything.
///     pub struct Config {
///         /// The size from which messages use rendezvous.
///         pub rendezvous: Auto<Size> = ("RNDV_THRESH", "auto"),
///         /// The TCP transport.
///         #[cfg(unix)]
///         pub tcp: Sockets,
///     }
/// }
///
/// let mut config = Config::default();
/// config.set("RNDV_THRESH", "16k")?;
/// assert_eq!(config.rendezvous, Auto::Fixed(Size(16384)));
/// assert_eq!(config.tcp.timeout, Duration::from_secs(30));
/// # Ok::<(), ucs::Error>(())
/// ```
#[macro_export]
macro_rules! options {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $table:ident {
            $(
                $(#[$(doc = $doc:literal)? $(cfg($cfg:meta))?])*
                $field_visibility:vis $field:ident : $type:ty $(= ($name:literal, $default:literal $(, $nearest:expr)?))?
            ),* $(,)?
        }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Debug)]
        #[non_exhaustive]
        $visibility struct $table {
            $(
                $($(#[doc = $doc])? $(#[cfg($cfg)])?)*
                $(#[doc = concat!("\n `UCX_", $name, "`, by default `", $default, "`.")])?
                $field_visibility $field: $type,
            )*
        }

        impl ::core::default::Default for $table {
            fn default() -> Self {
                Self {
                    $($($(#[cfg($cfg)])?)* $field: $crate::options!(@default $($name, $default)?),)*
                }
            }
        }

        #[allow(unused_mut, unused_variables)]
        impl $crate::config::Table for $table {
            fn entries(&self) -> ::std::vec::Vec<$crate::config::Entry> {
                let mut entries = ::std::vec::Vec::new();
                $(
                    $($(#[cfg($cfg)])?)*
                    entries.extend($crate::options!(@entries self.$field, [$($($doc,)?)*] $($name, $default)?));
                )*
                entries
            }

            fn assign(&mut self, name: &str, text: &str) -> $crate::Result<bool, ::std::string::String> {
                let mut found = false;
                $(
                    $($(#[cfg($cfg)])?)*
                    {
                        found |= $crate::options!(@assign self.$field, name, text $(, $name)?);
                    }
                )*
                Ok(found)
            }

            fn nearest(&self, name: &str, text: &str) -> ::core::option::Option<::std::string::String> {
                let mut found = None;
                $(
                    $($(#[cfg($cfg)])?)*
                    {
                        found = found.or_else(|| $crate::options!(@nearest self.$field, name, text $(, $name $(, $nearest)?)?));
                    }
                )*
                found
            }
        }
    };
    (@default) => { ::core::default::Default::default() };
    (@default $name:literal, $default:literal) => { $crate::config::expansion::default($name, $default) };
    (@entries $field:expr, $help:tt) => { $crate::config::Table::entries(&$field) };
    (@entries $field:expr, $help:tt $name:literal, $default:literal) => {
        [$crate::config::expansion::entry(&$field, $name, $default, &$help)]
    };
    (@nearest $field:expr, $wanted:ident, $text:ident) => { $crate::config::Table::nearest(&$field, $wanted, $text) };
    (@nearest $field:expr, $wanted:ident, $text:ident, $name:literal) => {
        $crate::options!(@nearest $field, $wanted, $text, $name, $crate::config::Value::nearest)
    };
    (@nearest $field:expr, $wanted:ident, $text:ident, $name:literal, $nearest:expr) => {
        if $wanted == $name { $crate::config::expansion::nearest(&$field, $text, $nearest) } else { None }
    };
    (@assign $field:expr, $wanted:ident, $text:ident) => {
        $crate::config::Table::assign(&mut $field, $wanted, $text)?
    };
    (@assign $field:expr, $wanted:ident, $text:ident, $name:literal) => {
        $wanted == $name && $crate::config::expansion::assign(&mut $field, $text)?
    };
}
