//! The types that an option can have, in UCX's syntax.
//!
//! Whatever a value prints reads back as the same value. Letter case never matters, except in a `String`.

/// A type that an option can have.
///
/// Besides those declared here: `bool`, integers (decimal or `0x` hex; `inf` for the largest `u32`,
/// `u64` or `usize`), `f64`, `String`, comma-separated `Vec`s, and `Duration`. A `Duration` of `inf` is
/// `Duration::MAX`, so add one to an `Instant` with `checked_add`.
pub trait Value: Sized {
    /// Reads `text`, which has no space at either end.
    fn parse(text: &str) -> Option<Self>;

    /// The value that is nearest to what UCX makes of `text`, which `parse` has refused.
    fn nearest(_text: &str) -> Option<Self> {
        None
    }

    /// Text that `parse` reads back as this value.
    fn print(&self) -> String;

    /// What `parse` accepts, worded to follow "it takes".
    fn syntax() -> String;
}

/// Declares an enum that is a [`Value`](crate::config::Value), and `Copy`, `Debug`, `Eq`, `Hash` and
/// `#[non_exhaustive]`. A variant prints as its first spelling.
///
/// ```
/// use ucs::config::Value;
///
/// ucs::choice! {
///     /// Who moves a large message.
///     pub enum Scheme {
///         /// The receiver.
///         Get = "get" | "get_zcopy",
///         /// The sender.
///         Put = "put",
///     }
/// }
///
/// assert_eq!(Scheme::parse("GET_ZCOPY"), Some(Scheme::Get));
/// assert_eq!(Scheme::syntax(), "one of get, put");
/// ```
#[macro_export]
macro_rules! choice {
    (
        $(#[$attribute:meta])*
        $visibility:vis enum $choice:ident {
            $($(#[$variant_attribute:meta])* $variant:ident = $name:literal $(| $alias:literal)*),+ $(,)?
        }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        $visibility enum $choice {
            $($(#[$variant_attribute])* $variant,)+
        }

        impl $crate::config::Value for $choice {
            fn parse(text: &str) -> ::core::option::Option<Self> {
                [$(($name, Self::$variant), $(($alias, Self::$variant),)*)+]
                    .into_iter()
                    .find_map(|(name, choice)| text.eq_ignore_ascii_case(name).then_some(choice))
            }

            fn print(&self) -> ::std::string::String {
                match self { $(Self::$variant => $name,)+ }.into()
            }

            fn syntax() -> ::std::string::String {
                format!("one of {}", [$($name),+].join(", "))
            }
        }
    };
}

choice! {
    /// Whether to use something that may be missing.
    pub enum Ternary {
        /// Use it, and fail without it.
        Yes = "yes" | "y" | "on" | "1" | "true",
        /// Do without.
        No = "no" | "n" | "off" | "0" | "false",
        /// Use it if it is there.
        Try = "try" | "maybe" | "auto",
    }
}

/// A value, or `auto` to let the library choose.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Auto<T> {
    /// The library chooses.
    #[default]
    Auto,
    /// The user chose.
    Fixed(T),
}

impl<T> Auto<T> {
    /// The user's choice, if there is one.
    pub fn fixed(self) -> Option<T> {
        match self {
            Self::Auto => None,
            Self::Fixed(value) => Some(value),
        }
    }

    /// The user's choice, or else `automatic`.
    pub fn unwrap_or(self, automatic: T) -> T {
        self.fixed().unwrap_or(automatic)
    }
}

impl<T> From<T> for Auto<T> {
    fn from(value: T) -> Self {
        Self::Fixed(value)
    }
}

impl<T: Value> Value for Auto<T> {
    fn parse(text: &str) -> Option<Self> {
        if text.eq_ignore_ascii_case("auto") { Some(Self::Auto) } else { T::parse(text).map(Self::Fixed) }
    }

    fn nearest(text: &str) -> Option<Self> {
        T::nearest(text).map(Self::Fixed)
    }

    fn print(&self) -> String {
        match self {
            Self::Auto => "auto".into(),
            Self::Fixed(value) => value.print(),
        }
    }

    fn syntax() -> String {
        format!("auto, or {}", T::syntax())
    }
}

impl Value for bool {
    fn parse(text: &str) -> Option<Self> {
        Ternary::parse(text).filter(|&choice| choice != Ternary::Try).map(|choice| choice == Ternary::Yes)
    }

    fn print(&self) -> String {
        if *self { "y" } else { "n" }.into()
    }

    fn syntax() -> String {
        "y or n".into()
    }
}

fn integer<T: TryFrom<i128>>(text: &str) -> Option<T> {
    let number = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) if digits.starts_with(['+', '-']) => return None,
        Some(digits) => i128::from_str_radix(digits, 16),
        None => text.parse(),
    };
    number.ok()?.try_into().ok()
}

/// The whole number that `text` starts with, and the rest. As in UCX, a negative one is no limit.
pub(super) fn leading_count(text: &str) -> Option<(u64, &str)> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (digits, rest) = unsigned.split_at(unsigned.bytes().take_while(u8::is_ascii_digit).count());
    let count = digits.parse().ok().filter(|&count| count == 0 || !text.starts_with('-'));
    (!digits.is_empty()).then_some((count.unwrap_or(u64::MAX), rest))
}

/// The count that UCX reads in `text`, or `max` if that is less.
fn nearest_count<T: TryFrom<u64>>(text: &str, max: T) -> Option<T> {
    let count = u64::parse(text).or_else(|| Some(leading_count(text)?.0))?;
    Some(count.try_into().unwrap_or(max))
}

macro_rules! bounded_integers {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn parse(text: &str) -> Option<Self> {
                integer(text)
            }

            fn nearest(text: &str) -> Option<Self> {
                nearest_count(text, Self::MAX).filter(|_| Self::MIN == 0)
            }

            fn print(&self) -> String {
                self.to_string()
            }

            fn syntax() -> String {
                format!("a whole number from {} to {}", Self::MIN, Self::MAX)
            }
        }
    )*};
}
bounded_integers!(u8, u16, i32, i64);

macro_rules! counts {
    ($($type:ty: $syntax:literal),*) => {$(
        impl Value for $type {
            fn parse(text: &str) -> Option<Self> {
                if text.eq_ignore_ascii_case("inf") { Some(Self::MAX) } else { integer(text) }
            }

            fn nearest(text: &str) -> Option<Self> {
                nearest_count(text, Self::MAX)
            }

            fn print(&self) -> String {
                if *self == Self::MAX { "inf".into() } else { self.to_string() }
            }

            fn syntax() -> String {
                $syntax.into()
            }
        }
    )*};
}
counts!(u32: "a whole number below 2^32, or inf", u64: "a whole number, or inf", usize: "a whole number, or inf");

impl Value for f64 {
    fn parse(text: &str) -> Option<Self> {
        text.parse().ok().filter(|number: &f64| number.is_finite())
    }

    fn print(&self) -> String {
        self.to_string()
    }

    fn syntax() -> String {
        "a number such as 1.5".into()
    }
}

impl Value for String {
    fn parse(text: &str) -> Option<Self> {
        Some(text.into())
    }

    fn print(&self) -> String {
        self.clone()
    }

    fn syntax() -> String {
        "text".into()
    }
}

impl<T: Value> Value for Vec<T> {
    fn parse(text: &str) -> Option<Self> {
        text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(T::parse).collect()
    }

    fn nearest(text: &str) -> Option<Self> {
        Some(Self::from_iter(text.split(',').map(str::trim).filter_map(T::parse)))
            .filter(|items| !items.is_empty())
    }

    fn print(&self) -> String {
        self.iter().map(T::print).collect::<Vec<_>>().join(",")
    }

    fn syntax() -> String {
        format!("a comma-separated list, each item {}", T::syntax())
    }
}
