use clap::Parser;

#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    vm: machine::VmArgs,
}

fn main() -> anyhow::Result<std::process::ExitCode> {
    Cli::parse().vm.run()
}
