{
  description = "CUDA kernels for LTX-Video and Llama-family models";

  # The builder reads one edition of build.toml; this revision's is 6.
  inputs.kernel-builder.url = "github:huggingface/kernels/a1d9aafba45ffa25e80da5a938684164fb4be741";

  outputs =
    { self, kernel-builder }:
    kernel-builder.lib.genKernelFlakeOutputs {
      inherit self;
      path = ./.;
    }
    // {
      # The pinned builder's command line, with which `make publish` uploads.
      apps = builtins.mapAttrs (_: packages: {
        kernel-builder = {
          type = "app";
          program = "${packages.kernel-builder}/bin/kernel-builder";
        };
      }) kernel-builder.packages;
    };
}
