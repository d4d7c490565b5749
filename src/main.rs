fn main() {
    tokenloom::cli::main()
}
