//! Parses Slurm's compressed lists of machines, such as `n[01-03,07],gpu5`.

/// The first name in `list`, or `None` if that name is malformed. The rest of the list is not checked.
pub(super) fn first(list: &str) -> Option<String> {
    let mut name = String::new();
    let mut rest = list;
    // A name is literal text with any number of bracketed ranges in it, as in `rack[2-3]-n[08-10]`.
    loop {
        let literal_len = rest.find(['[', ']', ',']).unwrap_or(rest.len());
        name += rest[..literal_len].trim();
        rest = &rest[literal_len..];
        let Some(after_bracket) = rest.strip_prefix('[') else { break };
        let (ranges, after_ranges) = after_bracket.split_once(']')?;
        let first_number = ranges.split([',', '-']).next()?;
        first_number.parse::<u64>().ok()?;
        // The number is copied as text, because its leading zeros are part of the name.
        name += first_number;
        rest = after_ranges;
    }
    if name.is_empty() || rest.starts_with(']') {
        return None;
    }
    Some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_name_of_any_list() {
        for (list, name) in [
            ("login", "login"),
            ("a,b", "a"),
            ("n[01-03,07]", "n01"),
            ("n[7,9-12],m[1-2]", "n7"),
            ("gpu-a100-5,n[1-2]", "gpu-a100-5"),
            ("rack[2-3]-n[008-010].site,x", "rack2-n008.site"),
        ] {
            assert_eq!(first(list).as_deref(), Some(name), "{list}");
        }
        for list in ["", ",a", "n[01-03", "n[]", "n[x]", "n]"] {
            assert_eq!(first(list), None, "{list}");
        }
    }
}
