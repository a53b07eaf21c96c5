//! Cargo leaves out a test target whose features are off, and says nothing. This says so.

#[test]
#[cfg(not(all(feature = "cli", feature = "opentelemetry", feature = "testing")))]
fn the_integration_suite_was_built() {
    panic!(
        "the integration suite was left out: run `scripts/with-services cargo test --all-features`"
    );
}
