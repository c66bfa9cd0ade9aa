//! Reads environment variables, and the durations that users write in them.

use std::time::Duration;

use rankwise_backend::Result;

use crate::error::config_error;

/// Looks up an environment variable. This is [`read_var`], except in tests.
pub(super) type VarLookup<'a> = &'a dyn Fn(&str) -> Result<Option<String>>;

/// Whether `name` has a value. A malformed value counts, so that it is reported and not ignored.
pub(super) fn is_set(var: VarLookup<'_>, name: &str) -> bool {
    var(name) != Ok(None)
}

/// Reads an environment variable and trims it. Returns `None` if it is unset or blank.
pub fn read_var(name: &str) -> Result<Option<String>> {
    let Some(value) = std::env::var_os(name) else { return Ok(None) };
    let Some(text) = value.to_str() else {
        return Err(config_error(format!("{name}={value:?} is not UTF-8")));
    };
    match text.trim() {
        "" => Ok(None),
        trimmed => Ok(Some(trimmed.to_owned())),
    }
}

/// Reads a duration such as `90`, `90s`, `500ms`, `10m` or `1.5h`. A bare number is in seconds.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let error = || {
        config_error(format!(
            "{text:?} is not a duration, or is out of range; write 90, 90s, 500ms or 10m"
        ))
    };
    let lower = text.trim().to_ascii_lowercase();
    let number = lower.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let seconds_per_unit = match &lower[number.len()..] {
        "ms" => 1e-3,
        "" | "s" | "sec" | "secs" => 1.0,
        "m" | "min" | "mins" => 60.0,
        "h" => 3600.0,
        _ => return Err(error()),
    };
    let count: f64 = number.trim().parse().map_err(|_| error())?;
    match Duration::try_from_secs_f64(seconds_per_unit * count) {
        Ok(duration) if !duration.is_zero() => Ok(duration),
        _ => Err(error()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_people_type_them() {
        for (text, millis) in [("90", 90_000), (" 90 S", 90_000), ("500ms", 500), ("1.5m", 90_000)]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)));
        }
        for text in ["", "0", "-1", "soon", "inf", "1e99", "5 days"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
