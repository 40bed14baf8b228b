//! Advice on `#SBATCH --gpu-bind=topo`, which `sbatch` refuses before a plugin can rewrite it.

use std::io::Read;
use std::path::Path;

use topobind_node::syntax::decode;

use super::scan::{self, Client, Options};

/// Directives stand at the top of a script.
const HEAD: u64 = 64 << 10;

/// The advice for a script, if it is a plain file: reading a pipe would take the text from `sbatch`.
pub fn advice_for(script: &Path) -> Option<String> {
    script.metadata().ok().filter(|meta| meta.is_file())?;
    let mut head = Vec::new();
    std::fs::File::open(script).ok()?.take(HEAD).read_to_end(&mut head).ok()?;
    advice(&decode(&head))
}

/// The line that gives the working spelling, if the script has a directive that needs it.
pub fn advice(script: &str) -> Option<String> {
    let is_head = |line: &&str| line.starts_with('#') || line.is_empty();
    let options = Options::common();
    script.lines().map(str::trim).take_while(is_head).zip(1..).find_map(|(line, number)| {
        let words = line.strip_prefix("#SBATCH")?.split('#').next()?.split_whitespace();
        let words =
            std::iter::once("sbatch").chain(words).map(|word| word.replace(['"', '\''], ""));
        let words: Vec<String> = words.collect();
        scan::scan(Client::Sbatch, &options, &words).bindings.iter().find_map(|found| {
            let (flag, value) = words[found.word].split_at(found.start);
            let working = found.form.is_bare_topo(value).then(|| found.form.rewrite(value))?;
            let flag = if flag.is_empty() {
                format!("{}=", words[found.word - 1])
            } else {
                flag.to_owned()
            };
            Some(match working {
                Ok(working) => format!(
                    "line {number}: sbatch refuses \"topo\" in a directive; write #SBATCH {flag}{}",
                    working?
                ),
                Err(error) => format!("line {number}: {error}"),
            })
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advice_keeps_the_users_keys() {
        let script =
            "#!/bin/sh\r\n\r\n#SBATCH -n 4 --gpu-bind \"topo:view=all\" # why\r\nsrun app\r\n";
        let advice = advice(script).unwrap();
        assert!(
            advice.starts_with("line 3:")
                && advice.ends_with("#SBATCH --gpu-bind=none,topo:view=all")
        );
    }

    #[test]
    fn what_sbatch_accepts_or_ignores_gets_no_advice() {
        for line in [
            "#SBATCH --gpu-bind=none,topo",
            "##SBATCH --gpu-bind=topo",
            "#SBATCH -n4 # --gpu-bind=topo",
            "date\n#SBATCH --gpu-bind=topo",
        ] {
            assert_eq!(advice(&format!("#!/bin/sh\n{line}\n")), None, "{line}");
        }
    }
}
