fn main() -> std::process::ExitCode {
    etcdform::cli::main()
}
