//! `--label`: each tenant has a function of its own, so a stack tells which label is right.

use sgxprof_profile::model::{Filter, ReadOptions};

use crate::replay::Replay;
use crate::stacks::whole;

#[test]
fn a_sample_has_the_label_of_its_own_moment() {
    for (label, values) in [
        ("request_id", ["70", "30"]),
        ("balance,signed", ["-7", "3"]),
        ("tenant,pointer", ["alice", "bob"]),
        ("tenant_name,chars", ["alice", "bob"]),
    ] {
        let recorded = Replay::of("labels").label(label).run();
        let mut labelled = 0;
        for (value, tenant) in values.into_iter().zip(["first", "second"]) {
            let filter = Filter { label: vec![value.into()], ..Filter::default() };
            let stacks = recorded.stacks(&ReadOptions { filter, ..ReadOptions::default() });
            stacks.expect_file(&format!("labels.{tenant}"));
            stacks.expect_all(|stack| stack == whole(&format!("labels serve work_for_{tenant}")));
            labelled += stacks.count(|_| true);
        }
        // The readers have no route to the variable until a sample has shown the image.
        assert!(labelled + 3 >= recorded.ticks, "{label}: {labelled} of {}", recorded.ticks);
    }
}
