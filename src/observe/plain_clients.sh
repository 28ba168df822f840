# shellcheck shell=sh
# Who is connected to a member, and whether what they say is TLS. It only reads.

# observe_clients SECONDS PORT...
observe_clients() {
  seconds=$1 filter=''
  shift
  for port; do filter="${filter:+$filter or }sport = :$port or dport = :$port"; done
  ss -Htnp state established "( $filter )" | sed 's/^/open /'
  # Both schemes share a port, so only the packets tell them apart. Nothing of their contents is printed.
  # shellcheck disable=SC2016 # For Perl.
  timeout "$seconds" perl -e '
    my %ports = map { $_ => 1 } @ARGV;
    socket(my $wire, 17, 2, unpack("S", pack("n", 3))) or exit;
    $| = 1;
    my %said;
    while (defined recv($wire, my $packet, 160, 0)) {
      my $version = ord($packet) >> 4;
      next unless length $packet > 40 && ($version == 4 || $version == 6);
      my ($at, $protocol, $width, $source) = $version == 4 ? (4 * (ord($packet) & 15), 9, 4, 12) : (40, 6, 16, 8);
      next unless vec($packet, $protocol, 8) == 6 && length $packet > $at + 20;
      my ($from, $to, $offset) = unpack("n n x8 C", substr($packet, $at, 13));
      my $start = $at + 4 * ($offset >> 4);
      # A short frame is padded with up to six bytes, which are no data.
      next unless ($ports{$to} || $ports{$from}) && length $packet > $start + 6;
      my ($address, $port) = $ports{$to} ? ($source, $from) : ($source + $width, $to);
      my $kind = substr($packet, $start, 3) =~ /^[\x14-\x17]\x03[\x01\x03]/ ? "tls" : "other";
      my $line = "$kind " . unpack("H*", substr($packet, $address, $width)) . " $port\n";
      print $line unless $said{$line}++;
    }' "$@" 2>/dev/null || :
  ss -Htnp state established "( $filter )" | sed 's/^/open /'
}
