//! Sizes, counts and durations as people read and type them.

use std::fmt::{self, Display};
use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Bytes(pub u64);

impl Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() / 10).min(5) as usize;
        let value = self.0 as f64 / (1_u64 << (10 * power)) as f64;
        let decimals = usize::from(power > 0 && value < 9.95);
        f.pad(&format!("{value:.decimals$} {}", ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]))
    }
}

/// A change of size, shown with its sign.
#[derive(Clone, Copy)]
pub struct Delta(pub i64);

impl Display for Delta {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}{}", if self.0 < 0 { '-' } else { '+' }, Bytes(self.0.unsigned_abs())))
    }
}

#[derive(Clone, Copy)]
pub struct Seconds(pub f64);

impl Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            seconds @ ..0.9995 => write!(f, "{:.0} ms", seconds * 1e3),
            seconds @ ..9.95 => write!(f, "{seconds:.1} s"),
            seconds @ ..120.0 => write!(f, "{seconds:.0} s"),
            seconds @ ..7200.0 => write!(f, "{:.0} min", seconds / 60.0),
            seconds @ ..172_800.0 => write!(f, "{:.0} h", seconds / 3600.0),
            seconds => write!(f, "{:.0} days", seconds / 86_400.0),
        }
    }
}

/// A number of things, with thousands separators: `Count(1200, "block")` is "1,200 blocks".
pub struct Count(pub u64, pub &'static str);

impl Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = self.0.to_string();
        let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
        let plural = if self.0 == 1 {
            ""
        } else if self.1.ends_with('s') {
            "es"
        } else {
            "s"
        };
        write!(f, "{} {}{plural}", groups.join(","), self.1)
    }
}

/// A bare number is in seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_secs(10 * 365 * 86_400);
    let duration = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text.trim()).ok(),
    };
    duration
        .filter(|duration| !duration.is_zero() && *duration <= LONGEST)
        .ok_or_else(|| "give a time above zero, such as 30, 30s, 5m or 1h30m".into())
}

/// Gives a share of one. The percent sign may be left out.
pub fn parse_percent(text: &str) -> Result<f64, String> {
    let percent = text
        .trim()
        .trim_end_matches('%')
        .trim()
        .parse()
        .ok()
        .filter(|percent| (0.01..=100.0).contains(percent));
    percent
        .map(|percent: f64| percent / 100.0)
        .ok_or_else(|| "give a percentage from 0.01 to 100, such as 3%".into())
}

/// Every prefix is binary, as it is to Slurm and Docker.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|prefix| ["", "b", "i", "ib"].iter().any(|end| unit == format!("{prefix}{end}")));
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(number, power)| number * 1024_f64.powi(power as i32));
    bytes
        .filter(|bytes| *bytes >= 0.0)
        .map(|bytes| bytes as u64)
        .ok_or_else(|| "give a size, such as 4096, 64k or 1.5GiB".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_counts_are_rounded_for_reading() {
        let shown = [0, 1023, 1536, 10 << 20, 5 << 40].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(shown, ["0 B", "1023 B", "1.5 KiB", "10 MiB", "5.0 TiB"]);
        assert_eq!(
            format!("{}, {}", Count(1_234_567, "block"), Count(2, "process")),
            "1,234,567 blocks, 2 processes"
        );
    }

    #[test]
    fn sizes_and_percentages_are_read_as_people_type_them() {
        assert_eq!(
            ["512MiB", "1.5 G", "64k", "1mb", "512"].map(parse_size),
            [512 << 20, 3 << 29, 64 << 10, 1 << 20, 512].map(Ok)
        );
        assert!(["-1G", "1x", "", "G"].iter().all(|text| parse_size(text).is_err()));
        assert_eq!(
            ["50%", "50", "0", "x"].map(|text| parse_percent(text).ok()),
            [Some(0.5), Some(0.5), None, None]
        );
    }

    #[test]
    fn durations_are_read_as_people_type_them() {
        let seconds = |text| parse_duration(text).map(|duration| duration.as_secs_f64()).ok();
        assert_eq!(
            ["30", "0.5", "30s", "1h30m", "250ms"].map(seconds),
            [30.0, 0.5, 30.0, 5400.0, 0.25].map(Some)
        );
        assert_eq!(["0", "-1", "soon", "", "inf"].map(seconds), [None; 5]);
    }
}
