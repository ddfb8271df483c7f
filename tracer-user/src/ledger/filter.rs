//! Which blocks and mappings the user wants to see. The others are still counted, so a filter never changes a
//! verdict: each site only tells how much of it is left out.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Held, Time};
use crate::units::{Bytes, Seconds};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Filter {
    pub older_ms: Option<u64>,
    pub min_bytes: Option<u64>,
    pub max_bytes: Option<u64>,
}

impl Filter {
    pub fn takes_size(&self, bytes: u64) -> bool {
        self.min_bytes.is_none_or(|least| bytes >= least) && self.max_bytes.is_none_or(|most| bytes <= most)
    }

    pub fn takes(&self, bytes: u64, born: Time, now: Time) -> bool {
        self.takes_size(bytes) && self.older_ms.is_none_or(|age| now.0.saturating_sub(born.0) >= age)
    }
}

/// "older than 500 ms and at least 64 KiB", or nothing.
impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.older_ms.map(|ms| format!("older than {}", Seconds(ms as f64 / 1e3))),
            self.min_bytes.map(|bytes| format!("at least {}", Bytes(bytes))),
            self.max_bytes.map(|bytes| format!("at most {}", Bytes(bytes))),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(" and "))
    }
}

impl Held {
    /// Counts something, and unless the filter takes it, counts it as left out too.
    pub(super) fn count_with(&mut self, is_taken: bool, count: impl Fn(&mut Self)) {
        count(self);
        if !is_taken {
            count(self.left_out.get_or_insert_default());
        }
    }

    pub(super) fn leave_out_all(&mut self) {
        self.left_out = Some(Box::new(Self { left_out: None, ..self.clone() }));
    }

    /// Leaves only what the filter takes.
    pub fn apply_filter(&mut self) {
        let Some(left_out) = self.left_out.take() else { return };
        let parts = [
            (&mut self.retained, left_out.retained),
            (&mut self.resident, left_out.resident),
            (&mut self.swapped, left_out.swapped),
            (&mut self.count, left_out.count),
            (&mut self.allocations, left_out.count),
        ];
        parts.into_iter().for_each(|(all, part)| *all = all.saturating_sub(part));
        self.replacing = self.replacing.min(self.retained);
        let mut rest = std::collections::BTreeMap::<_, u64>::new();
        left_out.threads.iter().for_each(|(tid, bytes)| *rest.entry(*tid).or_default() += bytes);
        self.threads.retain_mut(|(tid, bytes)| {
            let rest = rest.entry(*tid).or_default();
            let part = (*rest).min(*bytes);
            (*rest, *bytes) = (*rest - part, *bytes - part);
            *bytes > 0
        });
    }
}
