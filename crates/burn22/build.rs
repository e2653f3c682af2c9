//! Writes the ops that this crate shares with the one for Burn 0.21. Their source is generic over a
//! backend `B`, which tensors no longer have, and that is all that must change in it.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::{env, fs, io};

use burn_offload_ops::sources::SHARED;

const REPLACEMENTS: [(&str, &str); 9] = [
    ("<B: Backend>", ""),
    ("B: Backend, ", ""),
    (", B: Backend", ""),
    ("::<B>", ""),
    ("<B>", ""),
    ("<B, ", "<"),
    (", B>", ">"),
    ("B::Device", "Device"),
    ("crate::", "crate::ops::"),
];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets it"));
    let mut declarations = BTreeSet::new();
    for &(name, text) in SHARED {
        let (path, mut text) = (folder.join(name), text.to_owned());
        REPLACEMENTS.iter().for_each(|(from, to)| text = text.replace(from, to));
        fs::create_dir_all(path.parent().expect("it is in the folder"))?;
        fs::write(path, text)?;
        declarations.extend(name.split(['/', '.']).next().map(|module| format!("mod {module};\n")));
    }
    fs::write(folder.join("shared_ops.rs"), String::from_iter(declarations))
}
