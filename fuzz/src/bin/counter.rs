#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| weir::fuzzing::stored_counter(input));
