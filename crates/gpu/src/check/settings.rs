//! Settings of the check that deserve a warning.

use std::time::Duration;

use topobind_node::deadlines::STALL;

/// What is wrong with settings that are legal and can hardly be meant, each with its cure.
/// The floor is in percent.
pub fn doubtful_settings(floor: Option<f64>, deadline: Option<Duration>) -> Vec<(String, String)> {
    let mut doubts = Vec::new();
    match floor {
        Some(floor @ ..5.0) => doubts.push((
            format!("a floor of {floor} is in percent, so next to no slow link will fail"),
            "for 60% write 60".to_owned(),
        )),
        Some(floor) if floor > 90.0 => doubts.push((
            format!("a floor of {floor}% will fail healthy links, whose rates vary"),
            "use 90 or less, such as 60".to_owned(),
        )),
        _ => {}
    }
    let least = STALL + Duration::from_secs(2);
    if let Some(deadline) = deadline.filter(|deadline| *deadline < least) {
        doubts.push((
            format!("a deadline of {deadline:?} finds no hang, which takes {STALL:?} to tell"),
            format!("allow {least:?} or more"),
        ));
    }
    doubts
}
