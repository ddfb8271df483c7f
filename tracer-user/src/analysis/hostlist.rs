//! Slurm's way of listing hosts: `node[01-03,7],login`.

const MAX_HOSTS: usize = 1 << 17;

pub fn expand_hosts(list: &str) -> Result<Vec<String>, String> {
    let mut depth = 0;
    let patterns = list.split(|c: char| {
        depth += i32::from(c == '[') - i32::from(c == ']');
        depth == 0 && (c == ',' || c.is_whitespace())
    });
    let mut hosts = Vec::new();
    for pattern in patterns.filter(|pattern| !pattern.is_empty()) {
        expand(String::new(), pattern, &mut hosts)
            .ok_or("give hosts as Slurm does, such as node[01-16],login")?;
    }
    Ok(hosts)
}

fn expand(start: String, rest: &str, hosts: &mut Vec<String>) -> Option<()> {
    (hosts.len() < MAX_HOSTS && start.len() < 256).then_some(())?;
    let Some((before, rest)) = rest.split_once('[') else {
        return (!rest.contains(']')).then(|| hosts.push(start + rest));
    };
    let (ranges, after) = rest.split_once(']')?;
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let numbers =
            Some(first.parse::<u32>().ok()?..=last.parse().ok()?).filter(|numbers| !numbers.is_empty())?;
        for number in numbers {
            expand(format!("{start}{before}{number:0width$}", width = first.len().min(64)), after, hosts)?;
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_keep_their_zeros_and_multiply() {
        assert_eq!(
            expand_hosts("n[09-10,7],r[1-2]c[0] login").unwrap(),
            ["n09", "n10", "n7", "r1c0", "r2c0", "login"]
        );
    }

    #[test]
    fn a_broken_or_huge_list_is_refused() {
        assert!(
            ["n[1", "n]", "n[3-1]", "n[a]", "n[0-4000000000]"].iter().all(|list| expand_hosts(list).is_err())
        );
    }
}
