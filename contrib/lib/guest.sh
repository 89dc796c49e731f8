# shellcheck shell=bash
# The machine that contrib/guest emulates, and how to get its kernel. Source common.sh first.

# An old x86 processor is emulated about a third faster than one with every feature.
# shellcheck disable=SC2034  # for the scripts that source this one
case $(uname -m) in
    x86_64) debian_arch=amd64 emulator_package=qemu-system-x86 machine=pc processor=Nehalem console=ttyS0 ;;
    aarch64) debian_arch=arm64 emulator_package=qemu-system-arm machine=virt processor=max console=ttyAMA0 ;;
    *) die "there is no guest for $(uname -m)" ;;
esac
# The shared folders, the layer that takes their writes, and Soft-RoCE with links to run on.
modules=(virtio_pci 9pnet_virtio 9p overlay dummy veth crc32_generic rdma_rxe rdma_ucm ib_umad)
# shellcheck disable=SC2154  # from common.sh
init=$root/contrib/lib/guest-init
# shellcheck disable=SC2154
image=$cache/guest-$({ echo "${modules[*]}" && cat "$init"; } | cksum | cut -d' ' -f1)

# Fetches Debian's kernel into the current folder. Debian 12 offers 6.12 beside its default, 6.1.
download_kernel() {
    local series package
    for series in linux-image-6.12 linux-image; do
        package=$(holding apt apt-cache depends "$series-$debian_arch" 2>/dev/null |
            sed -n 's/.*Depends: \(linux-image-.*\)/\1/p')
        [[ -z $package ]] || break
    done
    [[ -n $package ]] && holding apt apt-get download -qq -o APT::Sandbox::User=root "$package"
}

# Makes $image: a kernel, and an initial disk with busybox, the modules and guest-init.
build_image() {
    [[ ! -d $image ]] || return 0
    say "building the guest in $image"
    rm -rf "$image.part"
    mkdir -p "$image.part"/{image,disk/bin,disk/modules}
    cd "$image.part" || exit
    download_kernel || { apt_get update || true; download_kernel; } || die "cannot download a Debian kernel"
    dpkg-deb --extract ./*.deb kernel
    [[ -d kernel/lib ]] || ln -s usr/lib kernel/lib
    local release verb file count=100
    release=$(basename kernel/lib/modules/*)
    depmod --basedir kernel "$release"

    # Numbered in the order that they must load in.
    modprobe --dirname "$PWD/kernel" --set-version "$release" --show-depends --all "${modules[@]}" >order
    while read -r verb file _; do
        [[ $verb == insmod && -f $file ]] || continue
        xz --decompress --force --stdout "$file" >"disk/modules/$count.ko"
        count=$((count + 1))
        rm "$file"
    done <order
    cp /bin/busybox disk/bin/
    install -m 755 "$init" disk/init
    (cd disk && find . | cpio --quiet --create --format newc) >image/initrd
    cp kernel/boot/vmlinuz-* image/kernel
    mv image "$image"
    rm -rf "$image.part"
}

need_guest() {
    need_packages "$emulator_package" busybox-static cpio kmod xz-utils iproute2 ibverbs-providers
    exclusively build_image
}
