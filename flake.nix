{
  description = "CUDA kernels for LTX-Video and Llama-family models";

  # This revision reads build.toml's edition 5; later ones want edition 6.
  inputs.kernel-builder.url = "github:huggingface/kernels/8ac69fc542a4306eade0759ef7c45b4f2ae57df0";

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
