//! The commands that a page of the manual shows.

use std::path::Path;

/// The fenced blocks of one language.
pub fn blocks(page: &Path, language: &str) -> Vec<String> {
    let text = std::fs::read_to_string(page).unwrap();
    let fenced = text.split("```").skip(1).step_by(2);
    fenced
        .filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'))
        .map(str::to_owned)
        .collect()
}

/// Each command, with its continued lines and here-document, and the output shown for it.
pub fn transcript(block: &str) -> Vec<(String, String)> {
    let mut steps: Vec<(String, String)> = Vec::new();
    for line in block.lines() {
        let open = |command: &str| {
            command.ends_with('\\') || command.contains("<<") && !command.ends_with("\nEOF")
        };
        match (steps.last_mut(), line.strip_prefix("$ ")) {
            (Some((command, _)), _) if open(command) => *command += &format!("\n{line}"),
            (_, Some(command)) => steps.push((command.to_owned(), String::new())),
            (Some((_, output)), None) => *output += &format!("{line}\n"),
            (None, None) => panic!("output without a command: {line}"),
        }
    }
    steps
}
