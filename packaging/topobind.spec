# Packs what `make rpm` has built and staged.
%global debug_package %{nil}
%global _build_id_links none
# The files are stripped already, and may be for another architecture than this machine's tools.
%global __os_install_post %{nil}
# The rpm of RHEL 8.0 cannot read zstd.
%global _binary_payload w9.gzdio

Name:    topobind
Version: %{package_version}
Release: 1
Summary: Topology-aware GPU binding and link health checks for Slurm
License: MIT OR Apache-2.0

%description
A SPANK plugin for srun --gpu-bind=topo, and the topobind command.
Installing it switches nothing on: see /usr/share/topobind/plugstack.conf.example.

%install
mkdir -p %{buildroot}/var/lib/topobind
cp -a %{stage} %{buildroot}/usr

%files
%defattr(-,root,root,755)
/usr/bin/topobind
/usr/lib/topobind
/usr/share/topobind
%doc /usr/share/doc/topobind
/usr/share/man/man1/*
/usr/share/man/man8/*
/usr/share/bash-completion/completions/topobind
/usr/share/zsh/site-functions/_topobind
/usr/share/fish/vendor_completions.d/topobind.fish
%dir /var/lib/topobind
