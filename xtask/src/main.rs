fn main() -> anyhow::Result<()> {
    for workloads in xtask::workloads::Workloads::ALL {
        println!("{}", workloads.build()?.display());
    }
    Ok(())
}
