//! How large a queue pair is, and the search for sizes that a device accepts.
//!
//! No query tells the limit on inline data, or how the sizes limit each other. Nor does `errno` tell a size that is too
//! large from any other failure: mlx5 sets `ENOMEM` for a long queue, and bnxt_re sets nothing. So the device is tried.

/// How large a queue pair's queues are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QpSizes {
    pub sends: u32,
    /// 0 with a shared receive queue.
    pub receives: u32,
    /// SGEs that a send or a write can gather.
    pub sges: u32,
    /// Bytes that a post can copy.
    pub inline: u32,
}

impl QpSizes {
    /// The least that the transports work with.
    const LEAST: Self = Self { sends: 32, receives: 32, sges: 2, inline: 0 };

    /// Calls `create` with these sizes, or else with the nearest below them that it accepts.
    ///
    /// # Errors
    /// Its error for the least sizes, which therefore has another cause.
    pub(super) fn negotiate<T, E>(mut self, mut create: impl FnMut(Self) -> Result<T, E>) -> Result<T, E> {
        let fields: [fn(&mut Self) -> &mut u32; 4] =
            [|it| &mut it.inline, |it| &mut it.sges, |it| &mut it.sends, |it| &mut it.receives];
        if let Ok(created) = create(self) {
            return Ok(created);
        }
        let mut agreed = Self::LEAST;
        for field in fields {
            *field(&mut agreed) = (*field(&mut agreed)).min(*field(&mut self));
        }
        create(agreed)?;
        for field in fields {
            let mut next = agreed;
            *field(&mut next) = *field(&mut self);
            while *field(&mut next) > *field(&mut agreed) {
                if create(next).is_ok() {
                    agreed = next;
                }
                *field(&mut next) = step_down(*field(&mut next));
            }
        }
        ucs::debug!("a device refuses a queue pair of {self:?}, and takes one of {agreed:?}");
        create(agreed)
    }
}

/// The next number below `size` that is a power of two, or three quarters of one.
fn step_down(size: u32) -> u32 {
    if size.is_power_of_two() { size - size.div_ceil(4) } else { 1 << size.ilog2() }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WANTED: QpSizes = QpSizes { sends: 4096, receives: 1024, sges: 12, inline: 128 };

    /// The outcome on a device that accepts what `fits`, and how often that was asked.
    fn run(fits: impl Fn(QpSizes) -> bool) -> (Option<QpSizes>, u32) {
        let mut attempts = 0;
        let outcome = WANTED.negotiate(|sizes| {
            attempts += 1;
            if fits(sizes) { Ok(sizes) } else { Err(()) }
        });
        (outcome.ok(), attempts)
    }

    #[test]
    fn only_the_size_that_is_refused_is_lowered() {
        assert_eq!(run(|it| it.inline <= 101).0, Some(QpSizes { inline: 96, ..WANTED }));
        assert_eq!(run(|it| it.inline == 0).0, Some(QpSizes { inline: 0, ..WANTED }));
        assert_eq!(run(|it| it.sges <= 6).0, Some(QpSizes { sges: 6, ..WANTED }));
        assert_eq!(run(|it| it.receives < 1024).0, Some(QpSizes { receives: 768, ..WANTED }));
        assert_eq!(run(|it| it.sends * it.sges <= 12_288).0, Some(QpSizes { sends: 1024, ..WANTED }));
    }

    #[test]
    fn there_is_no_search_on_a_device_that_takes_everything_or_nothing() {
        assert_eq!([run(|_| true), run(|_| false)], [(Some(WANTED), 1), (None, 2)]);
    }
}
