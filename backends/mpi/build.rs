//! Compiles `in_place.c`, and sets an rpath so that the plugin loads the MPI that it was built for.

fn main() {
    println!("cargo::rerun-if-changed=src/in_place.c");
    // Without an MPI, rsmpi's own build fails and says where it looked.
    let Ok(mpi) = build_probe_mpi::probe() else { return };
    cc::Build::new().file("src/in_place.c").includes(&mpi.include_paths).compile("in_place");
    for folder in mpi.lib_paths {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{}", folder.display());
    }
}
