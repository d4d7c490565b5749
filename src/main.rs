fn main() {
    // The image permits this capability, for ports under 1024. Elsewhere there is none to raise.
    #[cfg(target_os = "linux")]
    let _ = caps::raise(None, caps::CapSet::Effective, caps::Capability::CAP_NET_BIND_SERVICE);
    tokenloom::cli::main()
}
