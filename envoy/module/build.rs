//! How the module is linked, so that it loads and stays loaded in any of Envoy's images.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    // The distroless image has no libgcc_s. Found first, this script links its code in instead.
    let folder = env::var("OUT_DIR")?;
    fs::write(
        Path::new(&folder).join("libgcc_s.so"),
        "INPUT(-lgcc_eh -lgcc)",
    )?;
    println!("cargo::rustc-link-search=native={folder}");
    // Weir's threads outlive the last filter, even where a config leaves out `do_not_close`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    Ok(())
}
